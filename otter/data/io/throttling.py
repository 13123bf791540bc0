"""Honour a server's Retry-After header, in every request that this process then sends to that server."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
MAX_DELAY_SECONDS = 3600
_resume_times: dict[str, float] = {}  # by origin, on the monotonic clock


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds. A date is relative to the response's Date, since clocks may differ."""

    def parse_date(text: str) -> float:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()

    text = headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if text.replace(".", "", 1).isdigit():
            return float(text)
        return max(0, parse_date(text) - (parse_date(headers["Date"]) if "Date" in headers else time.time()))
    return None


def _check_delay(server: str, seconds: float) -> float:
    if seconds > MAX_DELAY_SECONDS:
        raise OtterError(
            f"{server} asks for no request in the next {seconds / 3600:.1f} h (Retry-After). "
            "Run the same command again after that."
        )
    return seconds


async def delay_request(request: Any, handler: Any) -> Any:
    """An aiohttp middleware. It only delays, so each library's own retries and their limits still apply."""
    origin = str(request.url.origin())
    while (seconds := _check_delay(origin, _resume_times.get(origin, 0) - time.monotonic())) > 0:
        await asyncio.sleep(seconds)
    response = await handler(request)
    if response.status >= 400 and (delay := parse_retry_after(response.headers)):
        if _resume_times.get(origin, 0) < time.monotonic() and delay <= MAX_DELAY_SECONDS:
            logger.info("%s answered %d, and asks to wait %.0f s.", origin, response.status, delay)
        _resume_times[origin] = max(_resume_times.get(origin, 0), time.monotonic() + delay)
    return response


def retry_throttled[T](action: Callable[[], T], server: str, attempts: int) -> T:
    """Repeat an `action` that does not use aiohttp, while its error has a response with Retry-After."""
    for _ in range(attempts - 1):
        try:
            return action()
        except Exception as error:
            responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
            headers: Any = next((response.headers for response in responses if response is not None), {})
            if (delay := parse_retry_after(headers)) is None:
                raise
            logger.info("%s asks to wait %.0f s.", server, _check_delay(server, delay))
            time.sleep(delay)
    return action()
