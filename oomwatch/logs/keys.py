"""Keys for failures, made from their content so that reading a log again gives the same ones."""

import hashlib

from oomwatch.engine.logs.line import Line

_REMEMBERED = 4096


class FailureKeys:
    def __init__(self) -> None:
        # Stands in for the stamp of a line that has none, as in a traceback on standard error.
        self.last_stamp: str | None = None
        self._counts: dict[str, int] = {}

    def make(self, line: Line, text: str) -> str:
        content = f"{line.any_stamp or self.last_stamp}|{line.pid}|{''.join(text.split())}"
        digest = hashlib.sha256(content.encode()).hexdigest()[:20]
        ordinal = self._counts[digest] = self._counts.pop(digest, 0) + 1
        if len(self._counts) > _REMEMBERED:
            del self._counts[next(iter(self._counts))]
        return f"{digest}-{ordinal}"
