"""Process start-up and exit, which take most of a small job's time."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.files import redact_credentials
from otter.runtime.temporary import exit_on_signals

# Libraries read these at import. Torch's threads otherwise spin while they wait, which makes a step ten times
# slower if anything else uses a core.
ENVIRONMENT_DEFAULTS = {"OMP_WAIT_POLICY": "passive"}
# pandas imports pyarrow if it is installed, and its allocator's thread would rule out the fork server.
ENVIRONMENT_DEFAULTS["JE_ARROW_MALLOC_CONF"] = "background_thread:false"


class _MessageFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "Warning: " * (record.levelno == logging.WARNING) + redact_credentials(record.getMessage())


def configure_logging() -> None:
    """Write the package's log records of level INFO and above to standard error."""
    logger, handler = logging.getLogger("otter"), logging.StreamHandler()
    handler.setFormatter(_MessageFormatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def run_as_command() -> Iterator[None]:
    """Wrap a process's main function. Errors that the user can fix give a message and no traceback."""
    exit_on_signals()
    configure_logging()
    try:
        yield
    except Interrupted as reason:
        logging.getLogger(__name__).info("%s", reason)
        sys.exit(os.EX_TEMPFAIL)
    except (OtterError, OSError) as error:
        sys.exit(f"Error: {redact_credentials(str(error))}")
    finally:
        if "triton" in sys.modules:  # Triton reports uncollected objects as leaks
            gc.unfreeze()
        else:  # saves 0.3 s of collecting torch's objects at exit
            gc.freeze()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector during imports, which create no garbage but spend 20 % of their time in it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
