"""Bytes in any chunking, as blocks of whole lines of bounded length."""

from collections.abc import Iterator

from oomwatch.records.units import KIB

# A scheduler dump has its figures at the end, so a cut line keeps both ends.
KEPT_END_BYTES = 256 * KIB
MAX_LINE_BYTES = 2 * KEPT_END_BYTES
_CUT_MARK = b" ... "


class LineBlocks:
    def __init__(self) -> None:
        self._partial = bytearray()
        self._was_cut = False
        self.cut_lines = 0

    def split(self, data: bytes) -> Iterator[bytes]:
        """Each block ends in a newline. No block is longer than two of the longest lines."""
        for start in range(0, len(data), MAX_LINE_BYTES):
            # NULs are the holes of a log that was truncated in place, or every other byte of UTF-16.
            piece = data[start : start + MAX_LINE_BYTES].replace(b"\0", b"")
            first, last = piece.find(b"\n"), piece.rfind(b"\n")
            if first < 0:
                self._extend(piece)
                continue
            self._extend(piece[:first])
            block = self._take() + piece[first : last + 1]
            self._extend(piece[last + 1 :])
            yield block

    def flush(self) -> bytes:
        """The last line, where it has no newline yet."""
        return self._take() + b"\n" if self._partial else b""

    def take_redrawn(self) -> bytes:
        """What a progress bar has drawn over in the line that is still open."""
        end = self._partial.rfind(b"\r")
        if end < 0 or self._partial.find(b"%|", 0, end) < 0:
            return b""
        drawn = bytes(self._partial[:end])
        del self._partial[:end]
        return drawn

    def _extend(self, piece: bytes) -> None:
        self._partial += piece
        if len(self._partial) > MAX_LINE_BYTES:
            self._partial[KEPT_END_BYTES - len(_CUT_MARK) : -KEPT_END_BYTES] = _CUT_MARK
            self._was_cut = True

    def _take(self) -> bytes:
        line, self._partial = bytes(self._partial), bytearray()
        self.cut_lines += self._was_cut
        self._was_cut = False
        return line
