import os
import stat

import pytest

from oomwatch.probe.oomwatch_probe.link import Link
from oomwatch.sources.probe import source as module
from oomwatch.sources.probe.setup import private_address
from oomwatch.sources.probe.source import CONNECT_SECONDS, SILENT_SECONDS, ProbeSource
from oomwatch.sources.process import procfs
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Server, Target

START = "start", {"worker": {"pid": 7}, "memory": {}}
ANOTHER_SERVER = Server(2**22, 1, 0)


class Watched:
    def __init__(self, address):
        self.address, self.target, self.now, self.seen = str(address), Target(), 0, []
        self.source = ProbeSource(self.address, self.target, lambda: self.now)
        self.state()

    def state(self):
        try:
            self.source.poll(self.seen.append)
        except Unavailable as trouble:
            self.remedy = trouble.remedy
            return f"{trouble.state}: {trouble.reason}"
        return "up"

    def worker(self, *message):
        link = Link(self.address)
        assert link.send(*message)
        return link


@pytest.fixture
def watched():
    return Watched(private_address())


@pytest.fixture
def own_server(monkeypatch):
    """This process passes for a server, and for its worker."""
    monkeypatch.setattr(module, "server_in", lambda line: line[0])
    return Server(*module.lineage(os.getpid())[0].key, 0)


def test_the_states_of_a_servers_life(watched):
    assert watched.state() == "waiting: no worker has connected"
    worker = watched.worker("loading", {})
    assert watched.state() == "waiting: vLLM is still starting"
    worker.send(*START)
    watched.target.answering = True
    assert (watched.state(), len(watched.seen)) == ("up", 1)
    worker.send(*START)
    worker.close()
    watched.state()
    watched.now += 60
    assert (watched.state(), len(watched.seen)) == ("waiting: vLLM's workers have ended", 2)


def test_one_worker_whose_probe_is_off_is_down_and_the_others_are_still_read(watched):
    workers = watched.worker(*START), watched.worker("off", {"reason": "KeyError"})
    assert (watched.state(), len(watched.seen)) == ("down: the probe turned itself off: KeyError", 1)
    workers[1].send("steps", {})
    assert watched.state() == "down: a worker's message can't be read"
    workers[1].send(*START)
    assert watched.state() == "up"


def test_a_probe_that_could_not_attach_is_remembered_until_the_next_server(watched):
    watched.target.server = ANOTHER_SERVER
    watched.worker("off", {"reason": "ImportError"}).close()
    assert watched.state() == watched.state() == "down: the probe turned itself off: ImportError"
    watched.target.server = Server(ANOTHER_SERVER.pid, 2, 0)
    assert watched.state() == "waiting: no worker has connected"


def test_a_server_that_serves_without_the_probe(watched):
    watched.target.answering = True
    assert watched.state() == "waiting: no worker has connected"
    watched.now += CONNECT_SECONDS
    assert watched.state() == "down: vLLM serves, but no worker has connected"
    assert "PYTHONPATH" in watched.remedy


@pytest.mark.parametrize(
    ("plugins", "hidden"), [("", True), ("other", True), ("other, oomwatch_probe", True), ("other,oomwatch_probe", False)]
)  # fmt: skip
def test_a_list_of_plugins_that_hides_it(watched, monkeypatch, plugins, hidden):
    monkeypatch.setattr(procfs, "environment", lambda pid: {"VLLM_PLUGINS": plugins})
    watched.target.server = ANOTHER_SERVER
    assert (watched.state() == "down: VLLM_PLUGINS hides the probe") == hidden


def test_a_silent_worker_is_not_up_for_ever(watched):
    worker = watched.worker(*START)
    assert watched.state() == "up"
    watched.now += SILENT_SECONDS
    assert watched.state() == "down: a worker's probe has fallen silent"
    worker.send(*START)
    assert watched.state() == "up"


def test_another_servers_worker_is_left_out_even_after_ours_has_ended(watched, own_server):
    watched.target.server = ANOTHER_SERVER
    worker = watched.worker(*START)
    assert watched.state() == "waiting: no worker has connected"
    watched.target.server = None
    worker.send(*START)
    assert (watched.state(), watched.seen) == ("waiting: no worker has connected", [])
    watched.target.server = own_server
    worker.send(*START)
    assert watched.state() == "up"


@pytest.mark.parametrize(("private", "ours", "taken"), [(True, False, 0), (True, True, 1), (False, False, 1)])
def test_another_user_may_use_a_private_socket_only_for_the_watched_server(
    tmp_path, monkeypatch, own_server, private, ours, taken
):
    monkeypatch.setattr(module, "_pid_and_user", lambda _: (os.getpid(), os.geteuid() + 1))
    watched = Watched(private_address() if private else tmp_path / "socket")
    watched.target.server = own_server if ours else None
    watched.worker(*START).close()
    watched.state()
    assert len(watched.seen) == taken


def test_a_flood_takes_turns_with_the_other_workers(watched):
    workers = [watched.worker(*START) for _ in range(2)]
    while workers[0].send(*START):
        pass
    assert (watched.state(), len(watched.seen)) == ("up", module.MOST_MESSAGES_A_POLL + 1)


def test_a_long_path_in_a_new_folder_is_open_to_every_user_and_made_again_if_deleted(tmp_path):
    path = tmp_path / ("long" * 50) / "probe.sock"
    watched = Watched(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666
    path.unlink()
    watched.state()
    worker = watched.worker(*START)
    assert watched.state() == "up"
    worker.close()


def test_a_second_daemon_takes_the_socket_only_when_the_first_has_ended(tmp_path):
    first, second = Watched(tmp_path / "socket"), Watched(tmp_path / "socket")
    assert second.state() == f"down: {tmp_path}/socket is in use"
    assert first.state() == "waiting: no worker has connected"
    first.source._listener.close()
    assert second.state() == "waiting: no worker has connected"


def test_a_file_that_is_no_socket_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert Watched(tmp_path / "file").state().endswith("is in use")
    assert Watched(tmp_path / "file/socket").state().startswith("down: cannot listen at")
    assert (tmp_path / "file").read_text() == "mine"
