"""The messages that wait for the watcher. In a flood, the output that looks least like an error is dropped."""

from oomwatch.records.units import KIB
from oomwatch.supervisor.channel import Kind

# Longer than a traceback, so that the blocks on both sides of an error's last line hold all of it.
BLOCK_BYTES = 64 * KIB
# The start-up is in the first blocks, and the shutdown in the last.
BLOCKS_KEPT_AT_EACH_END = 4
ERROR_WORDS = (b"error", b"traceback", b"fatal", b"memory", b"out of memory")


class Message:
    """No dataclass: importing that module would enlarge the supervisor."""

    def __init__(self, kind: Kind, words_nearby: int = 0) -> None:
        self.kind, self.body = kind, bytearray()
        self.words: set[bytes] = set()
        # The most error words in one block, of this one and its neighbours.
        self.words_nearby = words_nearby


class Backlog:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.messages: list[Message] = []

    def add(self, kind: Kind, body: bytes | bytearray) -> None:
        messages = self.messages
        if not messages or not kind is messages[-1].kind is Kind.OUTPUT or len(messages[-1].body) >= BLOCK_BYTES:
            messages.append(Message(kind, len(messages[-1].words) if messages else 0))
        last, text = messages[-1], body.lower()
        last.body += body
        last.words |= {word for word in ERROR_WORDS if word in text}
        for message in messages[-2:]:
            message.words_nearby = max(message.words_nearby, len(last.words))
        while sum(len(message.body) for message in messages) > self._most_bytes:
            index = min((index for index, each in enumerate(messages) if each.kind is Kind.OUTPUT), key=self._worth)
            after_gap = index and messages[index - 1].kind is Kind.DROPPED
            messages[index : index + 1] = [] if after_gap else [Message(Kind.DROPPED)]

    def _worth(self, index: int) -> tuple[bool, int, int]:
        """Of equal blocks the oldest is worth most, since the first error causes the others."""
        at_an_end = not BLOCKS_KEPT_AT_EACH_END <= index < len(self.messages) - BLOCKS_KEPT_AT_EACH_END
        return at_an_end, self.messages[index].words_nearby, -index
