"""The store as the rest of oomwatch sees it."""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from oomwatch.records.batch import Batch
from oomwatch.records.errors import UserError
from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.records.snapshot import StorageState
from oomwatch.records.start import MOST_STARTS, Start
from oomwatch.records.timeline import Timeline
from oomwatch.records.units import MIB
from oomwatch.store import database, folder, incidents, retention, starts, tables
from oomwatch.store.database import TROUBLE
from oomwatch.store.disk import Disk
from oomwatch.store.retention import Budget
from oomwatch.store.schema import pragma
from oomwatch.store.series import is_time, sealed_until

T = TypeVar("T")
Query = Callable[[Sequence[sqlite3.Connection]], T]

RETENTION_SECONDS = 7 * 86400
RETENTION_BYTES = 256 * MIB
MAX_SAMPLES = 1000
INCIDENTS_AT_ONCE = 20
HELD_BYTES = 3 * MIB
RETRY_SECONDS = 2.0


class Store(AbstractContextManager["Store"]):
    """Thread-safe. While the disk refuses writes, records go to a bounded database in memory and are read from both."""

    def __init__(self, data_dir: Path, retention_seconds: float, retention_bytes: int, lock: int | None) -> None:
        self.data_dir = data_dir
        # Told when the disk fails or returns, or a corrupt file is set aside. It must not block.
        self.on_news: Callable[[str], None] = lambda news: None
        self._retention_seconds = retention_seconds
        self._budget = Budget(retention_bytes)
        self._disk = Disk(data_dir / database.FILE_NAME, self._budget)
        # None where the store is read-only or closed.
        self._folder_lock = lock
        self._write_lock = threading.Lock()
        self._held: sqlite3.Connection | None = None
        self._held_lock = threading.Lock()
        self._trouble: str | None = None
        self._retry_at = 0.0
        # The time of the latest sample.
        self._now = time.time()
        self._sealed_until: int | None = None
        self._report_files_bytes = 0

    @classmethod
    def open(
        cls, data_dir: Path, retention_seconds: float = RETENTION_SECONDS, retention_bytes: int = RETENTION_BYTES
    ) -> "Store":
        """Lock the folder and open its store. A full disk is no error: recording then starts in memory."""
        store = cls(data_dir, retention_seconds, retention_bytes, folder.lock(data_dir))
        try:
            database.refuse_unwritable(store._disk.path)
            # Only a newer store is refused. Any other trouble is met again below, and survived.
            with suppress(*TROUBLE):
                store._disk.connect()
            store._on_disk(store._disk.connect)
        except UserError:
            store.close()
            raise
        store.trim_report_files()
        return store

    @classmethod
    def open_read_only(cls, data_dir: Path) -> "Store":
        """Open the store without changing the folder, whether or not a daemon is using it."""
        store = cls(data_dir, RETENTION_SECONDS, RETENTION_BYTES, None)
        try:
            store._disk.path.stat()
        except OSError as error:
            remedy = "run this as its owner" if isinstance(error, PermissionError) else "name the daemon's --data-dir"
            raise UserError(f"no store in {data_dir}: {error.strerror}; {remedy}") from None
        store.memo("")
        return store

    def write(self, batch: Batch) -> None:
        with self._write_lock:
            if self._folder_lock is None:
                return
            seal = self._advance(batch)
            self._recover()
            if self._held is None and self._on_disk(lambda: self._disk.write(batch, self._now, seal)):
                return
            self._hold(batch, seal)

    def prune(self, now: float) -> None:
        """Apply the age limit. The size limit is also applied by `write`."""
        with self._write_lock:
            if self._folder_lock is None:
                return
            self._recover()
            if self._held is None:
                self._on_disk(lambda: self._disk.prune(now - self._retention_seconds, self._now))

    def timeline(self, start: float, end: float, max_samples: int = MAX_SAMPLES) -> Timeline:
        return self._read(lambda databases: tables.timeline(databases, start, end, max_samples))

    def incidents(self, limit: int = 100, before: float | str | None = None) -> list[Incident]:
        """Newest first. `before` is a time, or the id that ended the previous page, which is safe with equal times."""
        return self._read(lambda databases: incidents.page(databases, limit, _text(before)))

    def each_incident(self, before: float | str | None = None) -> Iterator[Incident]:
        """Yield all incidents, newest first, with only a few in memory at a time."""
        while page := self.incidents(INCIDENTS_AT_ONCE, before):
            yield from page
            before = page[-1].id

    def report(self, id: str, with_timeline: bool = True) -> PostMortem | None:
        return self._read(lambda databases: incidents.report(databases, _text(id), with_timeline))

    def starts(self, limit: int = MOST_STARTS, before: float | str | None = None) -> list[Start]:
        """Newest first. `before` is a time, or the id that ended the previous page."""
        return self._read(lambda databases: starts.page(databases, limit, _text(before)))

    def has_start(self, id: str) -> bool:
        return self._read(lambda databases: starts.exists(databases, _text(id)))

    def memo(self, key: str) -> str | None:
        return self._read(lambda databases: tables.memo(databases, key))

    def repeats(self, fingerprint: str) -> tuple[int, float | None]:
        """How many incidents had this fingerprint, those that retention removed included, and the first one's time."""
        return self._read(lambda databases: incidents.repeats(databases, fingerprint))

    def state(self) -> StorageState:
        """Return the size and any trouble, without waiting for a read or a write."""
        size = database.size(self._disk.path) + self._report_files_bytes
        if trouble := self._trouble:
            remedy = (
                f"Free space in {self.data_dir} or make it writable. Until then new records are kept in memory, "
                "and are lost if oomwatch stops."
            )
            return StorageState(False, size, f"The store can't be written: {trouble}.", remedy)
        if aside := self._disk.aside:
            reason = f"The store was corrupt and was set aside as {aside.name}; its readable incidents were kept."
            return StorageState(True, size, reason, f"Check the disk, then delete {aside}*.")
        return StorageState(True, size)

    def tell_trouble(self) -> None:
        """Give `on_news` the state, unless all is well."""
        if (state := self.state()).reason:
            self.on_news(f"{state.reason} {state.remedy}")

    def trim_report_files(self) -> None:
        """Keep the report files within their share of the size limit."""
        self._report_files_bytes = folder.trim_report_files(self.data_dir, self._budget.report_files_bytes)

    def report_files_are_full(self) -> bool:
        """Whether some files may have been removed to make room. The rest then fill over half of their share."""
        return self._report_files_bytes > self._budget.report_files_bytes / 2

    def close(self) -> None:
        with self._write_lock:
            if self._folder_lock is not None:
                self._retry_at = 0
                self._recover()
                self._disk.close()
                os.close(self._folder_lock)
                self._folder_lock = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _advance(self, batch: Batch) -> bool:
        """Follow the samples' clock, and tell whether there are minutes to seal."""
        if batch.samples and is_time(batch.samples[-1].time):
            self._now = batch.samples[-1].time
        until = sealed_until(self._now)
        times = [record.time for records in (batch.samples, batch.peaks, batch.steps) for record in records]
        due = until != self._sealed_until or min(times, default=math.inf) < until
        self._sealed_until = until
        return due

    def _on_disk(self, action: Callable[[], object]) -> bool:
        """Run `action`, once more on a new file if this one proves corrupt. Where it fails, turn to memory."""
        was_writable, aside = self._trouble is None, self._disk.aside
        try:
            if self._disk.has_vanished():
                self._disk.close()
            try:
                action()
            except TROUBLE as error:
                if not database.is_corruption(error):
                    raise
                self._disk.set_aside()
                action()
            self._held = self._trouble = None
        except (*TROUBLE, UserError) as error:
            self._held = self._held or database.in_memory()
            self._trouble = (error.strerror if isinstance(error, OSError) else None) or str(error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
        writable = self._trouble is None
        if writable and not was_writable:
            self.on_news("The store is being written again.")
        if (was_writable and not writable) or self._disk.aside is not aside:
            self.tell_trouble()
        return writable

    def _hold(self, batch: Batch, seal: bool) -> None:
        assert self._held is not None
        if batch.reports:
            # A revision builds on what is stored, so that it keeps its timeline and its place.
            with suppress(*TROUBLE, UserError), self._disk.reading() as disk, self._held_lock:
                for id_ in {report.incident.id for report in batch.reports}.difference(incidents.ids(self._held)):
                    incidents.copy(disk, self._held, id_)
        with self._held_lock:
            tables.write(self._held, batch, self._now if seal else None)
            retention.make_room(self._held, HELD_BYTES, self._now)

    def _recover(self) -> None:
        if (held := self._held) and time.monotonic() >= self._retry_at:
            # No lock on `held`: nothing changes it meanwhile, and SQLite lets threads share a connection to read.
            self._on_disk(lambda: self._disk.absorb(held, self._now))

    def _read(self, query: Query[T]) -> T:
        aside = self._disk.aside
        try:
            return self._query(query)
        except (*TROUBLE, UserError) as error:
            if self._folder_lock is None:
                reason = str(error) if isinstance(error, UserError) else f"cannot read {self._disk.path}: {error}"
                raise UserError(reason) from None
            if database.is_corruption(error):
                self._replace_corrupt(aside)
        with suppress(*TROUBLE, UserError):
            return self._query(query)
        with self._held_lock:
            return query([self._held] if self._held else [])

    def _replace_corrupt(self, aside: Path | None) -> None:
        """Start a new file. `aside` is the last file that the caller saw set aside, so only one thread does it."""

        def replace() -> None:
            if self._disk.aside is aside:
                self._disk.set_aside()
            self._disk.connect()
            if self._held:
                self._disk.absorb(self._held, self._now)

        with self._write_lock:
            if self._folder_lock is not None:
                self._on_disk(replace)

    def _query(self, query: Query[T]) -> T:
        with self._disk.reading() as disk:
            # The first read fixes the disk's view. Memory is looked up on both sides of it, so that neither a
            # failure nor a recovery just then shows half of a batch.
            before = self._held
            pragma(disk, "user_version")
            held = [db for db in dict.fromkeys((before, self._held)) if db]
            with self._held_lock if held else nullcontext():
                return query([disk, *held])


def _text(value: T) -> T:
    """Replace undecodable bytes from a command line, which would make SQLite raise."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value  # type: ignore[return-value]
