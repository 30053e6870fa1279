"""Writes from a given second on until it is killed, and prints each second once it is readable."""

import itertools
import sys
from pathlib import Path

from oomwatch.records.incident import Incident
from oomwatch.records.postmortem import PostMortem
from oomwatch.store.store import Store
from tests.support.history import busy

INCIDENT_EVERY = 25


def write_forever(folder, first, output):
    store = Store.open(Path(folder))
    for second in itertools.count(first):
        batch = busy(second, second + 1, gpus=8)
        if second % INCIDENT_EVERY == 0:
            batch.reports.append(PostMortem(Incident(str(second), "killed", "idle", "low", "", "", time=second)))
        batch.memos["last"] = str(second)
        store.write(batch)
        store.prune(second)
        print(second, file=output, flush=True)


if __name__ == "__main__":
    write_forever(sys.argv[1], int(sys.argv[2]), sys.stdout)
