"""The store's file while a daemon writes it."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

from oomwatch.records.batch import Batch
from oomwatch.records.units import MIB
from oomwatch.store import database, folder, retention, tables
from oomwatch.store.retention import PAGE_BYTES, Budget
from oomwatch.store.schema import transaction

# A file that is far too large shrinks by this much at a time, so that no write waits long for it.
SHRINK_BYTES = 2 * MIB
# The least time between two reopenings, since each checks the whole file.
REOPEN_SECONDS = 60


class Disk:
    """One caller at a time may change it, while others read. Methods raise `database.TROUBLE`."""

    def __init__(self, path: Path, budget: Budget) -> None:
        self.path = path
        # Where the last corrupt file went.
        self.aside: Path | None = None
        self._budget = budget
        # After the size limit was lowered, this stays above the budget until the file has shrunk.
        self._limit = budget.database_bytes
        self._writer: sqlite3.Connection | None = None
        self._identity: os.stat_result | None = None
        self._unsalvaged: Path | None = None
        self._reopen_at = 0.0
        # One reading connection for all threads: each would have a page cache of its own.
        self._reader: sqlite3.Connection | None = None
        self._reader_lock = threading.RLock()

    def connect(self) -> sqlite3.Connection:
        if self._writer is None:
            folder.make(self.path.parent)
            # Keep temporary readers out: closing one would drop this whole process's locks on the file.
            with self._reader_lock:
                self._writer = writer = database.open_writer(self.path, self._budget)
            self._identity = self.path.stat()
            self._limit = max(self._budget.database_bytes, self._identity.st_size)
            if self._unsalvaged:
                database.salvage(self._unsalvaged, writer)
                self._unsalvaged = None
        return self._writer

    def write(self, batch: Batch, now: float, seal: bool) -> None:
        db = self.connect()
        database.keep_log_short(db, self.path, self._budget.log_bytes)
        with database.durable(db) if batch.reports else nullcontext():
            tables.write(db, batch, now if seal else None)
        if seal or batch.reports or batch.traces or batch.starts or self._limit > self._budget.database_bytes:
            self._fit(db, now)

    def absorb(self, held: sqlite3.Connection, now: float) -> None:
        """Take over what was kept in memory."""
        try:
            db = self.connect()
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            database.keep_log_short(db, self.path, self._budget.log_bytes)
            with database.durable(db):
                # Writes a page even where nothing was held, which proves that the disk is back.
                tables.write(db, Batch(memos={"": None}), None)
                tables.copy_lasting_records(held, db)
            tables.copy_history(held, db)
            self._fit(db, now)
        except sqlite3.OperationalError as error:
            # Files opened before a volume was remounted or reattached can stay dead. The next try opens them anew.
            may_be_dead = "disk I/O error" in str(error) or "readonly database" in str(error)
            if may_be_dead and time.monotonic() >= self._reopen_at and folder.accepts_writes(self.path.parent):
                self._reopen_at = time.monotonic() + REOPEN_SECONDS
                self.close()
            raise

    def prune(self, before: float, now: float) -> None:
        db = self.connect()
        retention.expire(db, before)
        self._fit(db, now)

    def has_vanished(self) -> bool:
        """Whether somebody removed or replaced the file. SQLite would go on writing to it unseen."""
        try:
            return self._identity is not None and not os.path.samestat(self._identity, self.path.stat())
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._reader_lock:
            if self._writer is None:
                with closing(database.open_reader(self.path)) as db, transaction(db):
                    yield db
                return
            self._reader = self._reader or database.open_shared_reader(self.path)
            with transaction(self._reader):
                yield self._reader

    def set_aside(self) -> None:
        # Renamed before it is closed, because closing would write the log into the damaged file.
        with self._reader_lock:
            try:
                self.aside = self._unsalvaged = database.set_aside(self.path)
            finally:
                self.close()

    def close(self) -> None:
        with self._reader_lock:
            for db in filter(None, (self._reader, self._writer)):
                with suppress(sqlite3.Error):
                    db.close()
            self._reader = self._writer = self._identity = None

    def _fit(self, db: sqlite3.Connection, now: float) -> None:
        limit = self._limit = max(self._limit - SHRINK_BYTES, self._budget.database_bytes)
        retention.make_room(db, limit, now)
        retention.release_space(db, limit, self._budget.log_bytes // 8 // PAGE_BYTES, SHRINK_BYTES)
        database.keep_log_short(db, self.path, self._budget.log_bytes)
