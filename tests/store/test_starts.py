import random
import sqlite3
from contextlib import closing

import pytest

from oomwatch.records.batch import Batch
from oomwatch.records.launch import Launch
from oomwatch.records.start import MOST_STARTS
from oomwatch.records.units import MIB
from oomwatch.store import database, starts
from oomwatch.store.store import Store
from tests.store.test_versions import unpack
from tests.support.history import START, kept_start


def numbers(store):
    return [start.number for start in store.starts(1000)]


def test_a_start_is_replaced_by_its_revision_and_has_no_age_limit(store):
    store.write(Batch(starts=[kept_start(1, outcome="serving", end=None), kept_start(2, time=None)]))
    store.write(Batch(starts=[kept_start(1)]))
    store.prune(START + 400 * 86400)
    assert store.starts() == [kept_start(2, time=None), kept_start(1)]


@pytest.mark.parametrize("loop", [{"served": False}, {"served": True}])
def test_a_crash_loop_keeps_its_first_and_latest_starts_and_those_before_it(store, loop):
    store.write(Batch(starts=[kept_start(1, "0.18.0"), kept_start(2), kept_start(3)]))
    store.write(Batch(starts=[kept_start(number, "0.35.0", **loop) for number in range(4, 301)]))
    assert numbers(store) == [*range(300, 300 - MOST_STARTS + 4, -1), 4, 3, 2, 1]


def test_failures_that_all_differ_do_not_push_out_a_start_that_served(store):
    store.write(Batch(starts=[kept_start(1), *(kept_start(n, f"0.{n}.0", served=False) for n in range(2, 151))]))
    assert numbers(store) == [*range(150, 151 - MOST_STARTS, -1), 1]


def test_large_starts_stay_within_the_size_limit(folder):
    with Store.open(folder, retention_bytes=MIB) as store:
        store.write(Batch(starts=[kept_start(1)]))
        for number in range(2, 40):
            launch = Launch(argv=[random.Random(number).randbytes(40_000).hex()])
            store.write(Batch(starts=[kept_start(number, served=False, launch=launch)]))
        assert store.state().size_bytes <= MIB and numbers(store)[0] == 39 and numbers(store)[-1] == 1


def test_starts_held_in_memory_reach_the_disk(store, folder):
    store.write(Batch(starts=[kept_start(1, outcome="serving")]))
    with closing(sqlite3.connect(folder / "oomwatch.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        store.write(Batch(starts=[kept_start(1), kept_start(2)]))
        assert not store.state().writable and store.starts() == [kept_start(2), kept_start(1)]
    store.close()
    assert Store.open_read_only(folder).starts() == [kept_start(2), kept_start(1)]


def test_a_store_that_is_set_aside_hands_on_its_starts(store, folder):
    store.write(Batch(starts=[kept_start(1)]))
    store.close()
    with closing(database.in_memory()) as new:
        database.salvage(folder / "oomwatch.db", new)
        assert starts.page([new], 10, None) == [kept_start(1)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_from_before_starts_were_kept_takes_them(folder, version):
    unpack(version, folder)
    with Store.open(folder) as store:
        assert store.starts() == []
        store.write(Batch(starts=[kept_start(1)]))
        assert store.state().writable and store.starts() == [kept_start(1)] and len(store.incidents()) == 2
