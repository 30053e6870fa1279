"""Made-up prompts and images. No two are alike, so that none of vLLM's caches saves any work."""

import random
import struct
import zlib


class Prompts:
    def __init__(self, vocabulary: int) -> None:
        self._random = random.Random(1)
        # Special tokens, such as an image's placeholder, are at either end of a vocabulary.
        self._ids = range(vocabulary // 8, vocabulary // 4)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._ids, k=count)

    def png(self, side: int) -> bytes:
        """Return a grey square, whose first row is noise."""
        # Each row starts with the number of its filter, which is 0 for none.
        rows = b"\0" + self._random.randbytes(side) + bytes((side + 1) * (side - 1))
        chunks = {b"IHDR": struct.pack(">II5B", side, side, 8, 0, 0, 0, 0), b"IDAT": zlib.compress(rows), b"IEND": b""}
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
            for kind, data in chunks.items()
        )
