"""One input of `explain`, as chunks of UTF-8 lines in the order in which they were printed."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any

from oomwatch.engine.logs import decoding, file_layout
from oomwatch.engine.logs.blocks import MAX_LINE_BYTES, LineBlocks
from oomwatch.records.errors import UserError
from oomwatch.records.units import KIB

CHUNK_BYTES = 512 * KIB
_UNPACKERS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh91AY": bz2.open,
}
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z"}

# Told a file's name, the bytes read from it so far, and its size where that is known.
Progress = Callable[[str, int, int | None], None]


class _Source(io.RawIOBase):
    """A stream whose head has been looked at. It counts what is read."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._stream, self._on_read, self._count = stream, on_read, 0
        self.head = self._unread = stream.read(8)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        data = data or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._count += len(data)
        self._on_read(self._count)
        return len(data)


class LogStream:
    """Opening reads the head, to learn the file's shape. Everything that it opens closes with `stack`."""

    def __init__(self, path: str, stack: contextlib.ExitStack, progress: Progress | None) -> None:
        self.name = "stdin" if path == "-" else os.fsencode(path).decode("utf-8", "replace")
        self.notes: list[str] = []
        self.cut_lines = 0
        # Set once a newest-first log has been read to its end.
        self.reversed_lines: int | None = None
        self._stack, self._progress = stack, progress or (lambda *_: None)
        head, self._chunks = _with_head(self._unpacked(path))
        if encoding := decoding.wide_encoding(head):
            head, self._chunks = _with_head(decoding.to_utf8(self._chunks, encoding))
        if decoding.has_only_returns(head):
            head, self._chunks = _with_head(chunk.replace(b"\r", b"\n") for chunk in self._chunks)
        self.is_empty = not head.removeprefix(b"\xef\xbb\xbf").strip() and len(head) < CHUNK_BYTES
        if wrapping := file_layout.find_wrapping(head):
            head, self._chunks = _with_head(file_layout.unwrap(self._blocks(self._chunks), wrapping))
        self.first_clock = file_layout.first_clock(head)
        self._newest_first = file_layout.is_newest_first(head)

    def chunks(self) -> Iterator[bytes]:
        if not self._newest_first:
            return self._chunks
        self.notes.append(f"{self.name} has its newest line first, and was read from its end.")
        try:
            spool = self._stack.enter_context(tempfile.SpooledTemporaryFile(8 * CHUNK_BYTES))  # noqa: SIM115
            sizes, self.reversed_lines = [], 0
            for block in _gathered(self._blocks(self._chunks)):
                lines = block.split(b"\n")[:-1]
                self.reversed_lines += len(lines)
                sizes.append(spool.write(b"\n".join(reversed(lines)) + b"\n"))
        except OSError as error:
            raise UserError(
                f"cannot turn {self.name} round in a temporary file: {error.strerror}. Set TMPDIR"
            ) from None
        return self._backwards(spool, sizes)

    def _backwards(self, spool: IO[bytes], sizes: list[int]) -> Iterator[bytes]:
        total = position = sum(sizes)
        for size in reversed(sizes):
            position -= size
            spool.seek(position)
            self._progress(self.name, total - position, total)
            yield spool.read(size)

    def _blocks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        blocks = LineBlocks()
        for chunk in chunks:
            yield from blocks.split(chunk)
        yield blocks.flush()
        self.cut_lines += blocks.cut_lines

    def _unpacked(self, path: str) -> Iterator[bytes]:
        if path == "-" and sys.stdin is None:
            raise UserError("cannot read stdin: it is closed")
        packed = False
        try:
            stream = sys.stdin.buffer if path == "-" else self._stack.enter_context(open(path, "rb"))  # noqa: SIM115
            size = _size_of(stream)
            source = _Source(stream, lambda count: self._progress(self.name, count, size))
            for mark, name in _OTHER_ARCHIVES.items():
                if source.head.startswith(mark):
                    raise UserError(f"{self.name} is a {name} archive: unpack it first")
            reader: io.BufferedIOBase = io.BufferedReader(source, 64 * KIB)
            for mark, unpack in _UNPACKERS.items():
                if source.head.startswith(mark):
                    reader, packed = unpack(reader), True
            yield from _gathered(iter(lambda: reader.read1(CHUNK_BYTES), b""))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if not packed:
                raise UserError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None
            self.notes.append(f"{self.name} is a damaged or incomplete archive, and was read up to that point.")


def _size_of(stream: IO[bytes]) -> int | None:
    with contextlib.suppress(OSError):
        status = os.fstat(stream.fileno())
        return status.st_size if stat.S_ISREG(status.st_mode) else None
    return None


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """In chunks large enough to be read quickly. What came before an error is still given."""
    held = bytearray()
    try:
        for piece in pieces:
            held += piece
            if len(held) >= CHUNK_BYTES - MAX_LINE_BYTES // 8:
                yield bytes(held)
                held.clear()
    except Exception:
        yield bytes(held)
        raise
    if held:
        yield bytes(held)


def _with_head(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all chunks from the start."""
    rest, head = iter(chunks), b""
    while len(head) < CHUNK_BYTES // 2 and (chunk := next(rest, None)) is not None:
        head += chunk
    return head, chain([head], rest)
