"""POSTs to a local server that are in flight together, and can be abandoned. They never pass a proxy."""

import contextlib
import http.client
import selectors
from dataclasses import dataclass
from urllib.parse import urlsplit

from oomwatch.records.units import KIB

KEPT_BYTES = 64 * KIB


@dataclass(frozen=True, slots=True)
class Answer:
    # None where the connection broke.
    status: int | None
    # Its first KEPT_BYTES.
    body: bytes = b""


class Posts(contextlib.ExitStack):
    """Leaving the block hangs up on the unanswered ones. TimeoutError means that one stalled for `seconds`."""

    def __init__(self, url: str, seconds: float) -> None:
        super().__init__()
        self._address, self._seconds = urlsplit(url).netloc, seconds
        self._waiting = self.enter_context(selectors.DefaultSelector())
        self.answers: list[Answer] = []

    @property
    def unanswered(self) -> int:
        return len(self._waiting.get_map())

    def add(self, path: str, headers: dict[str, str], body: bytes) -> None:
        connection = http.client.HTTPConnection(self._address, timeout=self._seconds)
        self.callback(connection.close)
        try:
            connection.request("POST", path, body, headers)
        except ConnectionError:
            self.answers.append(Answer(None))
        else:
            self._waiting.register(connection.sock, selectors.EVENT_READ, connection)

    def wait(self, seconds: float) -> None:
        """Wait at most so long for an answer, and collect all that have come."""
        for key, _ in self._waiting.select(seconds):
            self._waiting.unregister(key.fileobj)
            try:
                with key.data.getresponse() as response:
                    self.answers.append(Answer(response.status, response.read(KEPT_BYTES)))
            except (ConnectionError, http.client.HTTPException):
                self.answers.append(Answer(None))
            key.data.close()
