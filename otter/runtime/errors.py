"""The exceptions that users see as a message instead of a traceback."""

import difflib
import re
from collections.abc import Collection


def redact_credentials(text: str) -> str:
    """Remove the user name, password and query from every URL in `text`."""
    if "://" in text:  # a URL's path may have a space or an apostrophe, and its query an apostrophe
        text = re.sub(r"""\?[\w.%-]+=(?:[^\s'"]|'(?=[\w%&=]))*""", "", text)
    return re.sub(r"""(\w://)(?:[^/\s]*@)?([^\s?'"]*)(?:\?[^\s'"]*)?""", r"\1\2", text)


class OtterError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""

    def __str__(self) -> str:
        return redact_credentials(super().__str__())


class Interrupted(OtterError):
    """A job saved its state and stopped on request. Running it again resumes it."""


def suggest_choice(name: str, choices: Collection[str]) -> str:
    matches = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from {', '.join(choices)}."
