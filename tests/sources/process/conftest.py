import time

import psutil
import pytest

from oomwatch.records.observation import ProcessExit
from oomwatch.sources.address import parse_url
from oomwatch.sources.process import cgroup
from oomwatch.sources.process.source import ProcessSource
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Target
from tests.support.proc import FakeProc


class Watcher:
    """The process source, polled by hand. It never connects to its URL."""

    def __init__(self, pid, url, unit):
        self.target = Target(unit=unit)
        address = parse_url(url) if url else None
        self.source = ProcessSource(pid, address, self.target, time.monotonic)
        self.exits, self.trouble = [], None

    def poll(self):
        observations, self.trouble = [], None
        try:
            self.source.poll(observations.append)
        except Unavailable as error:
            self.trouble = error
        self.exits += [each for each in observations if isinstance(each, ProcessExit)]
        return observations[-1]

    def roles(self):
        return {member.pid: member.role for member in self.poll().members}

    def server(self):
        self.poll()
        return self.target.server and self.target.server.pid


@pytest.fixture
def proc(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return FakeProc(tmp_path)


@pytest.fixture
def watch(proc, tmp_path, monkeypatch):
    def start(pid=None, url=None, root=proc.root, unit=None):
        monkeypatch.setattr(psutil, "PROCFS_PATH", str(root))
        monkeypatch.setattr(cgroup, "MOUNT", str(tmp_path / "cgroup"))
        return Watcher(pid, url, unit)

    return start
