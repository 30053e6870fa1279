"""The SQLite file: opening it in every state that it can be in, and setting it aside when it is corrupt."""

import itertools
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from oomwatch.records.errors import UserError
from oomwatch.store import incidents, schema, starts, tables
from oomwatch.store.folder import file_size
from oomwatch.store.packing import Corrupt
from oomwatch.store.retention import PAGE_BYTES, Budget
from oomwatch.store.schema import migrate, pragma, transaction

FILE_NAME = "oomwatch.db"
SUFFIXES = ("-wal", "-shm", "")
CACHE_KIB = 256
BUSY_SECONDS = 0.25
# What a failing disk or a damaged file raises.
TROUBLE = (sqlite3.DatabaseError, Corrupt, OSError)


def is_corruption(error: BaseException) -> bool:
    # Before Python 3.11 an error has no code; only CORRUPT and NOTADB are raised as the base class.
    if isinstance(error, Corrupt) or type(error) is sqlite3.DatabaseError:
        return True
    signs = ("no such table", "no such column", "already exists", "unsupported file format", "Could not decode")
    return isinstance(error, sqlite3.OperationalError) and any(sign in str(error) for sign in signs)


def in_memory(version: int | None = None) -> sqlite3.Connection:
    db = _connect("file::memory:")
    db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
    migrate(db, version)
    return db


def open_writer(path: Path, budget: Budget) -> sqlite3.Connection:
    with _closed_on_error(_open(path, "mode=rwc")) as db:
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise Corrupt(verdict.splitlines()[-1])
        with closing(in_memory(pragma(db, "user_version"))) as model:
            if _tables(model) - _tables(db):
                raise Corrupt("it lacks oomwatch's tables")
        if pragma(db, "page_count") == 0:
            db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = OFF")
        db.execute(f"PRAGMA wal_autocheckpoint = {budget.log_bytes // 4 // PAGE_BYTES}")
        db.execute(f"PRAGMA journal_size_limit = {budget.log_bytes // 2}")
        migrate(db)
        return db


def open_reader(path: Path) -> sqlite3.Connection:
    """Open the store without needing the right to write. An older store is migrated in a private copy."""
    # Without a log nobody is writing, and an ordinary reader would leave files that the daemon's user may not own.
    options = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    try:
        db = _open(path, options)
    except sqlite3.OperationalError:
        # The log's shared index can't be made here. Build a private one, which needs no lock.
        db = _open(path, "mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE")
    if pragma(db, "user_version") == len(schema.MIGRATIONS):
        return db
    with closing(db), _closed_on_error(_connect("")) as copy:
        db.backup(copy)
        migrate(copy)
        return copy


def open_shared_reader(path: Path) -> sqlite3.Connection:
    """Open a reader for a process that also writes the store."""
    return _open(path, "mode=ro")


def refuse_unwritable(path: Path) -> None:
    for file in (Path(f"{path}{suffix}") for suffix in SUFFIXES):
        if file.exists() and not (file.is_file() and os.access(file, os.R_OK | os.W_OK, effective_ids=True)):
            raise UserError(f"cannot write to {file}; give it to this user, or choose another --data-dir")


@contextmanager
def durable(db: sqlite3.Connection) -> Iterator[None]:
    """Commits in here reach the disk before any reader sees them."""
    db.execute("PRAGMA synchronous = FULL")
    try:
        yield
    finally:
        db.execute("PRAGMA synchronous = NORMAL")


def keep_log_short(db: sqlite3.Connection, path: Path, limit: int) -> None:
    if file_size(f"{path}-wal") > limit and db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise sqlite3.OperationalError("database is locked by a reader, so its log can't be emptied")


def size(path: Path) -> int:
    return sum(file_size(f"{path}{suffix}") for suffix in SUFFIXES)


def set_aside(path: Path) -> Path:
    """Rename the file with its log. The log goes first, so that a new store can never meet it."""
    stem = f"{path.name}.corrupt-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
    aside = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    for suffix in SUFFIXES:
        with suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    return aside


def salvage(aside: Path, db: sqlite3.Connection) -> None:
    """Copy into `db` every incident, start and memo of the corrupt file that can still be read."""
    with suppress(*TROUBLE, UserError), closing(open_reader(aside)) as old:
        for id_ in incidents.ids(old):
            with suppress(*TROUBLE), transaction(db):
                incidents.copy(old, db, id_)
        with suppress(*TROUBLE):
            starts.copy(old, db)
        tables.copy_memos(old, db)


def _tables(db: sqlite3.Connection) -> set[tuple[str]]:
    return set(db.execute("SELECT name FROM sqlite_master"))


def _open(path: Path, options: str, *pragmas: str) -> sqlite3.Connection:
    with _closed_on_error(_connect(f"{path.absolute().as_uri()}?{options}", *pragmas)) as db:
        version = pragma(db, "user_version")
        if version < 0:
            raise Corrupt(f"its schema version is {version}")
        if version > len(schema.MIGRATIONS):
            raise UserError(
                f"the store in {path.parent} is from a newer oomwatch (schema version {version}; this one reads up to "
                f"{len(schema.MIGRATIONS)}); upgrade, or choose another --data-dir"
            )
        return db


def _connect(uri: str, *pragmas: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    with _closed_on_error(connection) as db:
        for statement in (*pragmas, f"PRAGMA cache_size = -{CACHE_KIB}", "PRAGMA temp_store = MEMORY"):
            db.execute(statement)
        return db


@contextmanager
def _closed_on_error(db: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    try:
        yield db
    except BaseException:
        db.close()
        raise
