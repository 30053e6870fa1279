"""Fills a real file system under a store, and makes it read-only. Run in a mount namespace of its own, with a folder to mount on."""

import errno
import os
import subprocess
import sys
from pathlib import Path

from oomwatch.records.batch import Batch
from oomwatch.records.errors import UserError
from oomwatch.store import store as store_module
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.daemon import eventually
from tests.support.history import START, busy, record


def fill(folder):
    try:
        with open(folder / "filler", "wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
    except OSError as error:
        assert error.errno == errno.ENOSPC


def free(folder, store):
    (folder / "filler").unlink()
    eventually(lambda: store.write(Batch()) or store.state().writable)


def turn_read_only(folder):
    """Linux won't remount under an open writer. So a read-only view covers the folder and replaces the open files."""
    subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.resolve().name in ("oomwatch.db", "oomwatch.db-wal"):
            with open(link.resolve(), "rb") as file:
                os.dup2(file.fileno(), int(link.name))


def holds(store, seconds):
    return store.timeline(START, START + 999).samples == busy(START, START + seconds).samples


def main(folder):
    store_module.RETRY_SECONDS = 0.05
    fill(folder)
    with Store.open(folder) as store:
        record(store, START, START + 100, seconds_at_once=1)
        assert not store.state().writable and holds(store, 100), "full before the first start"
        free(folder, store)
        fill(folder)
        record(store, START + 100, START + 700, seconds_at_once=1)
        store.write(Batch(reports=[reports.report()]))
        assert not store.state().writable and holds(store, 700), "filled while running"
        free(folder, store)
    fill(folder)
    with Store.open(folder) as store:
        record(store, START + 700, START + 800)
        assert not store.state().writable and holds(store, 800), "full at a restart"
        free(folder, store)

        turn_read_only(folder)
        record(store, START + 800, START + 900, seconds_at_once=1)
        store.write(Batch(reports=[reports.report(id="meanwhile")]))
        assert not store.state().writable and holds(store, 900), "read-only while running"
        assert store.report("meanwhile") == reports.report(id="meanwhile")
        subprocess.run(["umount", "--lazy", folder], check=True)
        eventually(lambda: store.write(Batch()) or store.state().writable, "recovery with the old files dead", 20)

    subprocess.run(["mount", "-o", "remount,ro,bind", folder], check=True)
    reader = Store.open_read_only(folder)
    assert reader.report("meanwhile")
    assert holds(reader, 900) and reader.report(reports.incident().id) == reports.report()
    try:
        Store.open(folder)
    except UserError as error:
        print(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
