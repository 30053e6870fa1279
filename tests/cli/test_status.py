import json
import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from oomwatch.cli import status
from oomwatch.store.slots import Slot, slot_folders, write_slot
from tests.support.command_line import runner
from tests.support.page_server import page_server


@pytest.fixture
def run(monkeypatch, capsys):
    return runner(monkeypatch, capsys)


@contextmanager
def stranger(answer, then=b""):
    """A server that isn't oomwatch. After `answer` it repeats `then` slowly until the test ends."""
    done = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)
            with suppress(OSError):
                self.request.sendall(answer)
                while (then or not answer) and not done.wait(0.05):
                    self.request.sendall(then)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            done.set()
            server.shutdown()


def test_a_running_daemon_is_shown(run, tmp_path):
    with page_server(tmp_path) as server:
        server.advance(0, provenance="simulated")
        result = run("status", server.url)
    text = " ".join(result.out.split())
    assert result.status == 0
    assert text.startswith("[SIMULATED]")
    for phrase in [
        "acme/chat-7b | vLLM 0.19.0",
        "Phase decode",
        "GPU headroom 128 MiB",
        "Only 128 MiB were left",
        f"{server.url}/api/v1/incidents/a1b2c3d4/report",
        "Weights 14 GiB",
        "prefill +896 MiB",
        "vLLM log off No log is followed. Pass --log FILE.",
    ]:
        assert phrase in text


def test_the_address_may_be_given_in_any_usual_form(run, tmp_path, monkeypatch):
    with page_server(tmp_path) as server:
        monkeypatch.setenv("OOMWATCH_LISTEN", server.url.replace("http://127.0.0.1", "0.0.0.0"))
        for given in (
            [],
            [server.url.removeprefix("http://")],
            [server.url + "/?range=1h"],
            [server.url + "/api/v1/status"],
        ):
            assert json.loads(run("status", *given, "--format", "json").out)["phase"] == "decode"


def test_where_the_first_server_is_gone_the_next_is_shown(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with page_server(tmp_path / "data") as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{closed.getsockname()[1]}", server.url.replace("http://127.0.0.1", "0.0.0.0")]
        for folder, address in zip(slot_folders(), addresses, strict=False):
            folder.mkdir(parents=True)
            write_slot(folder, Slot(address=address, pid=os.getpid()))
        result = run("status")
    assert (result.status, result.err) == (0, "") and server.url in result.out


def test_the_token(run, tmp_path):
    (tmp_path / "token").write_text("sesame\r\n", encoding="utf-8-sig")
    with page_server(tmp_path / "data", token="sesame") as server:
        assert "needs a token" in run("status", server.url).refusal()
        assert "refused the token" in run("status", server.url, "--token", "wrong").refusal()
        assert run("status", server.url, "--token", "sesame").status == 0
        assert run("status", server.url, "--token-file", tmp_path / "token").status == 0
        assert "cannot read" in run("status", server.url, "--token-file", tmp_path / "absent").refusal()
        assert "without spaces" in run("status", server.url, "--token", "a\nb").refusal()
        assert "secret" not in run("status", server.url.replace("//", "//user:secret@")).refusal()


def test_nothing_answers(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "nothing answers at" in run("status", f"127.0.0.1:{closed.getsockname()[1]}").refusal()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.0 404 Not Found\r\n\r\n", "isn't oomwatch"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n", "proxy"),
        (b"HTTP/1.0 302 Found\r\nLocation: /login\r\n\r\n", "redirect"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not with oomwatch's status"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"time": 1}', "not with oomwatch's status"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b"[" * 5_000_000, "more than 4 MiB"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b"[" * 100_000, "not with oomwatch's status"),
        (b"SSH-2.0-OpenSSH\r\n", "doesn't speak HTTP"),
    ],
    ids=["404", "502", "redirect", "html", "json", "huge", "deep", "ssh"],
)
def test_something_else_answers(run, answer, cause):
    with stranger(answer) as url:
        assert cause in run("status", url).refusal()


def test_tls_to_a_plain_port(run):
    with stranger(b"HTTP/1.0 400 Bad Request\r\n\r\n") as url:
        assert "TLS" in run("status", url.replace("http", "https")).refusal()


@pytest.mark.parametrize(
    ("answer", "then"), [(b"", b""), (b"HTTP/1.0 200 OK\r\nA: ", b"a"), (b"HTTP/1.0 200 OK\r\n\r\n", b" ")]
)
def test_a_silent_or_endless_answer_is_given_up(run, monkeypatch, answer, then):
    monkeypatch.setattr(status, "TIMEOUT_SECONDS", 0.3)
    with stranger(answer, then) as url:
        assert "didn't finish its answer in" in run("status", url).refusal()


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "http://[::1"])
def test_a_malformed_url_is_refused(run, url):
    assert "URL must look like" in run("status", url).refusal()
