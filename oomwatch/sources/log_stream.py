"""One input of `explain`, as chunks of UTF-8 lines in the order in which they were printed."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any

from oomwatch.engine.logs import exports, file_layout
from oomwatch.engine.logs.blocks import MAX_LINE_BYTES, LineBlocks
from oomwatch.records.errors import UserError
from oomwatch.records.units import KIB

CHUNK_BYTES = 512 * KIB
_MAX_COMPRESSIONS = 4
_UNPACKERS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"]\0\0": lzma.open,
    b"BZh": bz2.open,
}

# Told a file's name, the bytes read from it so far, and its size where that is known.
Progress = Callable[[str, int, int | None], None]


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._unread = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size


class LogStream:
    """Opening reads the head, to learn the file's shape. Everything that it opens closes with `stack`."""

    def __init__(self, path: str, stack: contextlib.ExitStack, progress: Progress) -> None:
        self.name = "stdin" if path == "-" else os.fsencode(path).decode("utf-8", "replace")
        # Set once a newest-first log has been read to its end.
        self.reversed_lines: int | None = None
        self._path, self._stack, self._progress = path, stack, progress
        head, chunks = self._open()
        self.is_empty = not head.strip() and len(head) < CHUNK_BYTES // 2
        self.first_clock = file_layout.first_clock(head)
        self._newest_first = file_layout.is_newest_first(head)
        # A waiting decompressor holds megabytes, so a file is opened again in its turn. A pipe can't be.
        self._chunks = None if path != "-" and os.path.isfile(path) and len(head) >= CHUNK_BYTES // 2 else chunks

    def chunks(self) -> Iterator[bytes]:
        chunks = self._chunks or self._open()[1]
        if not self._newest_first:
            return chunks
        self.notes.append(f"{self.name} has its newest line first, and was read from its end.")
        try:
            spool = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            sizes, self.reversed_lines = [], 0
            for block in _gathered(self._blocks(chunks)):
                self.reversed_lines += block.count(b"\n")
                sizes.append(spool.write(file_layout.reversed_lines(block)))
            spool.flush()
        except OSError as error:
            raise UserError(f"cannot reverse {self.name} in a temporary file: {error.strerror}. Set TMPDIR") from None
        return self._backwards(spool, sizes)

    def _open(self) -> tuple[bytes, Iterator[bytes]]:
        self.notes: list[str] = []
        self.cut_lines = layers = 0
        head, chunks = _with_head(self._read())
        while unpack := next((unpack for mark, unpack in _UNPACKERS.items() if head.startswith(mark)), None):
            if (layers := layers + 1) > _MAX_COMPRESSIONS:
                raise UserError(f"{self.name} is compressed more than {_MAX_COMPRESSIONS} times: unpack it first")
            head, chunks = _with_head(self._unpacked(unpack(io.BufferedReader(_ChunkReader(chunks)))))
        if archive := exports.archive_form(head):
            raise UserError(f"{self.name} is {archive}")
        # Leading NULs are no encoding, but the hole of a log that was truncated in place.
        if any(head[:4]) and (encoding := json.detect_encoding(head)) != "utf-8":
            head, chunks = _with_head(text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
        if b"\n" not in head[:-1] and b"\r" in head:
            head, chunks = _with_head(chunk.replace(b"\r", b"\n") for chunk in chunks)
        if b'"MESSAGE"' in head:
            head, chunks = _with_head(map(exports.with_text_messages, self._blocks(chunks)))
        if export := exports.export_form(head.decode("utf-8", "replace")):
            raise UserError(f"{self.name} is {export}")
        wrapping = file_layout.find_wrapping(head)
        return _with_head(file_layout.unwrap(self._blocks(chunks), wrapping)) if wrapping else (head, chunks)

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

    def _read(self) -> Iterator[bytes]:
        try:
            with contextlib.nullcontext(sys.stdin.buffer) if self._path == "-" else open(self._path, "rb") as file:
                done, size = 0, None if self._path == "-" else os.path.getsize(self._path)
                while chunk := file.read(CHUNK_BYTES):
                    done += len(chunk)
                    self._progress(self.name, done, size)
                    yield chunk
        except OSError as error:
            raise UserError(f"cannot read {self.name}: {error.strerror or error}") from None

    def _unpacked(self, reader: io.BufferedIOBase) -> Iterator[bytes]:
        try:
            yield from _gathered(iter(lambda: reader.read1(CHUNK_BYTES), b""))
        except (OSError, EOFError, zlib.error, lzma.LZMAError):
            self.notes.append(f"{self.name} is a damaged or incomplete archive. It was read up to the damage.")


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
