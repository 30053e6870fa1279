"""Several daemons on one machine, none of which names a folder or a port."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from oomwatch.daemon import slot
from oomwatch.daemon.settings import Settings
from oomwatch.records.errors import UserError
from oomwatch.store.folder import default_data_dir
from oomwatch.store.slots import read_slot, write_slot


class Running(contextlib.ExitStack):
    def __init__(self, settings):
        super().__init__()
        self.folder = self.enter_context(slot.open_store(settings)).data_dir
        self.port = self.enter_context(slot.listen(settings, self.folder)).getsockname()[1]
        self.has = self.folder, self.port
        # A real daemon's process ends with it.
        self.callback(lambda: write_slot(self.folder, replace(read_slot(self.folder), pid=None)))


@pytest.fixture
def first_port():
    """Below the ports that Linux hands out, so that no other test gets them."""
    return 20_000 + os.getpid() % 100 * 100


@pytest.fixture
def start(tmp_path, monkeypatch, first_port):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    unnamed = Settings(f"127.0.0.1:{first_port}", str(default_data_dir()), chooses_port=True, chooses_folder=True)
    with contextlib.ExitStack() as stack:
        yield lambda command="", **given: stack.enter_context(
            Running(replace(unnamed, command=command.split(), **given))
        )


def test_servers_that_follow_each_other_keep_the_default_folder_and_port(start, first_port):
    for command in ("vllm serve a", "vllm serve b --port 8001", "./serve.sh"):
        with start(command) as alone:
            assert alone.has == (default_data_dir(), first_port)


@pytest.mark.parametrize(
    "commands",
    [
        [
            "vllm serve m",
            "vllm serve m --port 8001",
            "env A=1 python -m vllm.entrypoints.openai.api_server --port=8002",
        ],
        ["./serve.sh a", "./serve.sh b", "./other.sh"],
        [f"docker run -p {port}:8000 vllm/vllm-openai m" for port in (8000, 8001, 8002)],
    ],
)
def test_each_finds_its_own_again_in_any_order(start, commands, first_port):
    daemons = {command: start(command) for command in commands}
    assert len({part for daemon in daemons.values() for part in daemon.has}) == 6
    for daemon in daemons.values():
        daemon.close()
    with start("vllm serve alone --port 9001") as alone:
        assert alone.has == (default_data_dir(), first_port)
    with start(commands[1]), start("vllm serve newcomer --port 9000") as newcomer:
        assert {*newcomer.has}.isdisjoint(part for daemon in daemons.values() for part in daemon.has)
    for command in reversed(commands):
        assert start(command).has == daemons[command].has


def test_a_fix_makes_no_other_server(start):
    with start("vllm serve a"), start("vllm serve b --port 8001") as before:
        pass
    assert start("vllm serve b-fp8 --max-num-seqs 8 --port 8001").has == before.has


def test_those_that_start_together_share_nothing(start):
    with ThreadPoolExecutor(6) as pool:
        daemons = list(pool.map(start, [f"vllm serve m --port {8000 + number // 2}" for number in range(6)]))
    assert len({part for daemon in daemons for part in daemon.has}) == 12


def test_one_server_started_twice_by_mistake_does_not_close_the_default_folder(start):
    with start("vllm serve a"), start("vllm serve a"):
        pass
    assert start("vllm serve a --port 8005").folder == default_data_dir()


def test_a_folder_whose_records_have_expired_is_free_again(start):
    with start("vllm serve a"), start("vllm serve b --port 8001") as expired:
        pass
    for path in expired.folder.iterdir():
        os.utime(path, (0, 0))
    assert [start(f"vllm serve c --port {port}").folder for port in (8002, 8003)] == [
        default_data_dir(),
        expired.folder,
    ]


def test_what_was_named_is_never_replaced(start, tmp_path):
    first = start("vllm serve a")
    with pytest.raises(UserError, match="another oomwatch is using"):
        start("vllm serve b --port 8001", chooses_folder=False)
    settings = Settings(f"127.0.0.1:{first.port}", str(tmp_path), chooses_folder=True)
    with pytest.raises(UserError, match="in use"):
        slot.listen(settings, tmp_path)


def test_the_default_folder_returns_to_the_default_port(start, first_port):
    with socket.create_server(("127.0.0.1", first_port)), start("vllm serve a") as displaced:
        assert displaced.port != first_port
    assert start("vllm serve a").port == first_port


def test_units_leave_the_default_port_and_keep_their_own(start, tmp_path, first_port):
    def unit(name):
        return start(unit=name, data_dir=str(tmp_path / name), chooses_folder=False)

    with unit("a") as a, unit("b") as b:
        assert len({first_port, a.port, b.port}) == 3
    assert [unit("b").port, unit("a").port] == [b.port, a.port]


def test_the_note_holds_no_secret(start):
    for command in ("./serve.sh hunter22", "vllm serve m --api-key hunter22"):
        assert "hunter22" not in (start(command).folder / "slot.json").read_text()


def test_machines_that_share_a_home_folder_each_have_the_default_port(start, monkeypatch, first_port):
    other = Settings(data_dir=str(default_data_dir()), listen="127.0.0.1:0", chooses_folder=True)
    with monkeypatch.context() as there:
        there.setattr(socket, "gethostname", lambda: "another machine")
        store = slot.open_store(other)
    with store:
        first, second = start("vllm serve a"), start("vllm serve b --port 8001")
    assert (first.port, second.port) == (first_port, first_port + 1) and first.folder != default_data_dir()
