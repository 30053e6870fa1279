"""Writing a command's result."""

import os
import sys

from oomwatch.records.errors import UserError


def wants_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def write_result(text: str) -> None:
    """Write UTF-8 whatever the locale, so that no character in a log can make it fail."""
    data = memoryview(text.encode(errors="backslashreplace"))
    try:
        sys.stdout.flush()
        # Under PYTHONUNBUFFERED, a write may take only a part.
        while data:
            data = data[sys.stdout.buffer.write(data) :]
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_output()
        raise UserError(f"cannot write the result: {error.strerror}") from None


def discard_output() -> None:
    """Drop the output of a failed write. Python would otherwise try it again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
