import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from oomwatch.records.errors import UserError
from oomwatch.store import schema
from oomwatch.store.store import Store
from tests.store.fixtures.write_fixture import HERE, contents

VERSIONS = range(1, len(schema.MIGRATIONS) + 1)


def unpack(version, folder):
    (folder / "oomwatch.db").write_bytes(gzip.decompress((HERE / f"version-{version}.db.gz").read_bytes()))
    return json.loads(gzip.decompress((HERE / f"version-{version}.json.gz").read_bytes()))


def as_known_then(found, expected):
    """Without the fields that records have gained since."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: as_known_then(found[key], value) for key, value in expected.items()}
    if isinstance(found, list) and isinstance(expected, list):
        return [as_known_then(*pair) for pair in zip(found, expected, strict=True)]
    return found


def query(folder, statement):
    with closing(sqlite3.connect(folder / "oomwatch.db")) as db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize("opening", [Store.open, Store.open_read_only])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_store_of_every_version_opens_whole(folder, version, opening):
    expected = unpack(version, folder)
    assert len(expected["reports"]) == 2 and len(expected["timelines"][0]["samples"]) == 5
    with opening(folder) as store:
        assert as_known_then(contents(store), expected) == expected


def test_a_daemon_migrates_the_store_and_a_reader_only_its_own_copy(folder, monkeypatch):
    expected, current = unpack(1, folder), len(schema.MIGRATIONS)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("UPDATE memos SET value = '\"migrated\"'",)])
    for opening, version in ((Store.open_read_only, 1), (Store.open, current + 1)):
        with opening(folder) as store:
            assert as_known_then(contents(store), expected) == expected | {"memo": "migrated"}
        assert query(folder, "PRAGMA user_version") == [(version,)]


def test_a_migration_that_fails_changes_nothing(folder, monkeypatch):
    unpack(VERSIONS[-1], folder)
    failing = ("DELETE FROM memos", "UPDATE phases SET phase = NULL")
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, failing])
    with Store.open(folder) as store:
        assert not store.state().writable
    assert query(folder, "PRAGMA user_version") == [(VERSIONS[-1],)]
    assert query(folder, "SELECT key FROM memos") == [("log_cursor",)]


def test_a_newer_store_is_refused_and_left_alone(folder):
    unpack(1, folder)
    query(folder, "PRAGMA user_version = 99")
    before = (folder / "oomwatch.db").read_bytes()
    # Twice, because a refusal must also let go of the folder.
    for opening in (Store.open, Store.open, Store.open_read_only):
        with pytest.raises(UserError, match=r"newer oomwatch \(schema version 99"):
            opening(folder)
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
