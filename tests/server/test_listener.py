import http.client
import socket
import threading
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from oomwatch.records.errors import UserError
from oomwatch.server import listener, request_limits
from oomwatch.server.listener import bind, is_loopback
from oomwatch.store.store import Store
from tests.support.daemon import eventually
from tests.support.history import START, record
from tests.support.server import StillBackend, raw_client, request_for, serving

TIMELINE = f"/api/v1/timeline?start={START}&end={START + 300}"
INCIDENTS = "/api/v1/incidents"
LAST_CHUNK = b"}\r\n0\r\n\r\n"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("listener")) as opened:
        record(opened, START, START + 300, gpus=8)
        yield opened


@pytest.fixture
def client():
    with httpx.Client(timeout=60) as opened:
        yield opened


class GatedStore:
    """Lists no incidents, and only once it is let through."""

    def __init__(self):
        self.gate, self.calls = threading.Event(), []

    def each_incident(self, before):
        self.calls.append(time.monotonic())
        assert self.gate.wait(60)
        return []


def read_until_dropped(connection):
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(65536):
            received += data
    return received


def ask_health(connection):
    connection.sendall(request_for("/healthz"))
    answer = http.client.HTTPResponse(connection)
    answer.begin()
    return answer.read() == b'{"status":"ok"}'


@pytest.mark.parametrize("listen, loopback", [("127.0.0.1:0", True), ("localhost:0", True), (":0", False)])
def test_bind_tells_loopback_from_the_rest(listen, loopback):
    with bind(listen) as sock:
        assert is_loopback(sock) == loopback and not sock.get_inheritable()


def test_bind_takes_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 here")
    with bind("[::1]:0") as sock:
        assert is_loopback(sock)


@pytest.mark.parametrize(
    "listen", ["", "9877", "localhost", "a:b", "a:65536", "a:-1", "a:²", "http://a:1", "a:" + "9" * 5000]
)
def test_a_malformed_address_gets_one_line(listen):
    with pytest.raises(UserError, match="--listen takes HOST:PORT"):
        bind(listen)


def test_a_busy_port_gets_one_line_and_is_free_after_stop(store, client):
    with serving(StillBackend(store)) as url:
        address = url.removeprefix("http://")
        with pytest.raises(
            UserError, match=f"^cannot listen on {address}: Address already in use; choose another port"
        ):
            bind(address)
        assert client.get(f"{url}/healthz").status_code == 200
    bind(address).close()


def test_stopping_drops_clients_and_logs_nothing(store, caplog):
    with ExitStack() as stack:
        with serving(StillBackend(store)) as url:
            idle, stalled = (stack.enter_context(raw_client(url, sent)) for sent in (b"", request_for(TIMELINE)))
            assert stalled.recv(12) == b"HTTP/1.1 200"
            assert b"400" in read_until_dropped(stack.enter_context(raw_client(url, b"\x16\x03\x01 nonsense\r\n\r\n")))
        assert read_until_dropped(idle) == b""
        assert not read_until_dropped(stalled).endswith(LAST_CHUNK)
    assert caplog.records == []


def test_slow_clients_are_timed_out(store, monkeypatch):
    monkeypatch.setattr(listener, "REQUEST_SECONDS", 0.3)
    with (
        serving(StillBackend(store)) as url,
        raw_client(url, request_for(TIMELINE)) as unread,
        raw_client(url) as silent,
        raw_client(url, b"GET /healthz HTTP/1.1\r\nX: ") as dripping,
    ):
        with pytest.raises(ConnectionError):
            for _ in range(1200):
                dripping.sendall(b"x")
                time.sleep(0.05)
        assert read_until_dropped(silent) == b""
        assert not read_until_dropped(unread).endswith(LAST_CHUNK)


def test_a_patient_reader_gets_the_whole_answer(store):
    request = request_for(TIMELINE).replace(b"Host:", b"Connection: close\r\nHost:")
    with serving(StillBackend(store)) as url, raw_client(url, request) as reader:
        assert read_until_dropped(reader).endswith(LAST_CHUNK)


def test_an_answer_makes_its_connection_the_freshest(store, client, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
    with serving(StillBackend(store)) as url, raw_client(url) as older, raw_client(url) as idle:
        assert ask_health(idle) and ask_health(older)
        assert client.get(f"{url}/healthz").status_code == 200
        assert ask_health(older) and read_until_dropped(idle) == b""


def test_when_connections_run_out_the_stalest_makes_way(store, client, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 20)
    with serving(StillBackend(store)) as url, ExitStack() as stack:
        hogs = [stack.enter_context(raw_client(url, b"GET / HT")) for _ in range(20)]
        assert client.get(f"{url}/metrics").status_code == 200
        assert read_until_dropped(hogs[0]) == b""
        hogs[-1].sendall(b"TP/1.1\r\nHost: test\r\n\r\n")
        assert hogs[-1].recv(12) == b"HTTP/1.1 200"


def test_a_client_that_does_not_read_delays_nobody_and_is_dropped_when_memory_is_needed(store, client, monkeypatch):
    monkeypatch.setattr(request_limits, "MAX_UNREAD_BYTES", 1000)
    with serving(StillBackend(store)) as url, raw_client(url, request_for(TIMELINE)) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert len(client.get(url + TIMELINE).json()["samples"]) == 300
        assert not read_until_dropped(unread).endswith(LAST_CHUNK)


def test_fifty_greedy_clients_share_one_worker_while_probes_and_scrapes_are_answered(client):
    gated = GatedStore()
    with serving(StillBackend(gated)) as url, ExitStack() as stack:
        first = stack.enter_context(raw_client(url, request_for(INCIDENTS)))
        eventually(lambda: gated.calls)
        queries = [f"?limit={limit}" for limit in range(1, 11)] + [""] * 40
        greedy = [stack.enter_context(raw_client(url, request_for(INCIDENTS + query))) for query in queries]
        for connection in greedy[:5] + greedy[10:15]:
            connection.close()
        for path in ("/healthz", "/metrics", "/api/v1/status"):
            assert client.get(url + path).status_code == 200
        assert len(gated.calls) == 1
        gated.gate.set()
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in [first, *greedy[5:10], *greedy[15:]])
    # Nothing is built for the ten who left.
    assert len(gated.calls) == 1 + 40


def test_a_stuck_queue_says_when_to_come_back(client, monkeypatch):
    store = GatedStore()
    with serving(StillBackend(store)) as url, raw_client(url, request_for(INCIDENTS)) as first:
        eventually(lambda: store.calls)
        with monkeypatch.context() as patch:
            patch.setattr(request_limits, "WAIT_SECONDS", 0.05)
            refusal = client.get(url + INCIDENTS)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "5")
        store.gate.set()
        assert first.recv(12) == b"HTTP/1.1 200"
        assert client.get(url + INCIDENTS).status_code == 200


def test_after_a_burst_a_queue_rests_in_proportion_to_its_work(client, monkeypatch):
    work = 0.03
    monkeypatch.setattr(request_limits, "BURST_SECONDS", work)
    store = GatedStore()

    def compute(timeout):
        until = time.process_time() + work
        while time.process_time() < until:
            pass
        return True

    store.gate.wait = compute
    with serving(StillBackend(store)) as url:
        assert all(client.get(url + INCIDENTS).status_code == 200 for _ in range(6))
    assert store.calls[-1] - store.calls[0] >= 3 * work / request_limits.WORK_SHARE


def test_a_failing_handler_frees_its_queue():
    with serving(StillBackend(store=None)) as url:
        assert [httpx.get(url + INCIDENTS, timeout=60).status_code for _ in range(2)] == [500, 500]
