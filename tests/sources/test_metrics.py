import base64
import socket
import ssl
import threading
from itertools import pairwise

import pytest
import trustme

from oomwatch.net.client import read_body
from oomwatch.records.errors import UserError
from oomwatch.records.observation import ScrapeFailed
from oomwatch.sources.address import Address, parse_url
from oomwatch.sources.metrics import source as metrics_source
from oomwatch.sources.metrics.source import MetricsSource
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Server, Target
from tests.support.metrics_endpoint import MetricsEndpoint, exposition


class Scraper:
    """The source on a clock that moves when told."""

    def __init__(self, url):
        self.now, self.target, self.trouble = 0.0, Target(), None
        self.source = MetricsSource(parse_url(url) if url else None, self.target, lambda: self.now)

    def poll(self, after=1.0):
        self.now += after
        observations, self.trouble = [], None
        try:
            self.source.poll(observations.append)
        except Unavailable as error:
            self.trouble = error
        return observations[-1] if observations else None


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(metrics_source, "SCRAPE_SECONDS", 60)
    monkeypatch.setattr(metrics_source, "SIDE_REQUEST_SECONDS", 60)


@pytest.fixture
def endpoint():
    with MetricsEndpoint(exposition(started=500.0)) as endpoint:
        yield endpoint.start()


def test_one_connection_and_one_version_request_for_each_server(endpoint, monkeypatch):
    with MetricsEndpoint() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        scraper = Scraper(endpoint.url)
        for tokens in range(10):
            endpoint.text = exposition(running=1, generation_tokens=tokens, started=500.0)
            scrape = scraper.poll()
    assert (scrape.version, scrape.engines[0].generation_tokens, scraper.trouble) == ("0.32.0", 9, None)
    assert (endpoint.connections, endpoint.count("/version"), endpoint.count("/health")) == (1, 1, 0)

    endpoint.stop()
    endpoint.text, endpoint.version = exposition(started=600.0), "0.33.0"
    endpoint.start()
    assert scraper.poll().version == "0.33.0"


def test_rises_bring_extra_scrapes_but_never_more_than_two_a_second(endpoint):
    scraper, times = Scraper(endpoint.url), []
    for _ in range(320):
        scraper.source.ask_for_extra()
        if scraper.poll(after=1 / 64):
            times.append(scraper.now)
    assert len(times) == 10
    assert all(third - first >= 1 for first, third in zip(times, times[2:], strict=False))
    assert all(second - first >= 0.2 for first, second in pairwise(times))


def test_a_refusal_is_waiting_unless_the_process_that_answered_is_still_there(endpoint):
    endpoint.stop()
    scraper = Scraper(endpoint.url)
    scraper.target.server = Server(100, 1, 500.0)
    assert scraper.poll(after=600) == ScrapeFailed(600, refused=True) and scraper.trouble.state == "waiting"
    endpoint.start()
    scraper.poll()
    endpoint.stop()
    assert scraper.poll().refused and scraper.trouble.state == "waiting"
    assert scraper.poll(after=3).refused and scraper.trouble.state == "down"
    scraper.target.server = Server(200, 2, 600.0)
    assert scraper.poll().refused and scraper.trouble.state == "waiting"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("hang", "didn't finish its answer in 0.3 s"),
        ("drip", "didn't finish its answer"),
        ("drip_headers", "didn't finish its answer in 0.3 s"),
        ("500", "status 500"),
        ("html", "a web page"),
        ("nan", "vllm:num_requests_running NaN"),
        ("huge", "more than 8 MiB"),
        ("endless", "more than 8 MiB"),
    ],
)
def test_a_fault_is_down_with_its_reason_and_the_next_good_answer_is_up(endpoint, monkeypatch, fault, reason):
    scraper = Scraper(endpoint.url)
    endpoint.fault = fault
    with monkeypatch.context() as hurry:
        if "didn't" in reason:
            hurry.setattr(metrics_source, "SCRAPE_SECONDS", 0.3)
        assert scraper.poll() == ScrapeFailed(1, refused=False, timed_out="didn't" in reason)
    assert scraper.trouble.state == "down" and reason in scraper.trouble.reason
    endpoint.fault = None
    assert scraper.poll().engines and scraper.trouble is None


def test_a_host_whose_name_is_gone_is_unreachable(endpoint, monkeypatch):
    def forgotten(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    scraper = Scraper(endpoint.url)
    monkeypatch.setattr(socket, "getaddrinfo", forgotten)
    assert scraper.poll() == ScrapeFailed(1, refused=False, unreachable=True)
    assert "can't be reached" in scraper.trouble.reason


def test_one_impossible_value_is_down_but_the_rest_is_kept(endpoint):
    endpoint.text = exposition(running=3, kv_usage="nan")
    scraper = Scraper(endpoint.url)
    (engine,) = scraper.poll().engines
    assert (engine.running, engine.kv_usage, scraper.trouble.state) == (3, None, "down")


@pytest.mark.parametrize(("version", "said"), [("0.32.0", "--disable-log-stats"), (None, "may not be vLLM")])
def test_a_server_without_vllms_metrics_says_why(endpoint, version, said):
    endpoint.text, endpoint.version = "process_open_fds 33.0\n", version
    scraper = Scraper(endpoint.url)
    for _ in range(3):
        assert not scraper.poll().refused
    assert said in scraper.trouble.reason + scraper.trouble.remedy and endpoint.count("/version") == 1


@pytest.mark.parametrize(("running", "within", "most_checks"), [(2, 2, 10), (0, 4, 5)])
def test_a_dead_engine_behind_a_live_server_is_noticed(endpoint, running, within, most_checks):
    endpoint.text = exposition(running=running)
    scraper = Scraper(endpoint.url)
    assert all(scraper.poll().healthy for _ in range(20)) and endpoint.count("/health") <= most_checks
    endpoint.health = 503
    assert not [scraper.poll() for _ in range(within)][-1].healthy
    endpoint.health = 200
    assert [scraper.poll() for _ in range(2)][-1].healthy


def test_an_engines_exit_has_health_asked_at_once_and_a_404_says_nothing(endpoint):
    scraper = Scraper(endpoint.url)
    scraper.poll()
    scraper.target.engine_exits += 1
    endpoint.health = 404
    assert scraper.poll().healthy
    endpoint.health = 500
    assert not scraper.poll().healthy


def test_without_a_url_the_found_servers_address_is_used_unless_an_older_server_has_it(endpoint):
    scraper = Scraper(None)
    assert scraper.poll() is None and scraper.trouble.state == "waiting"
    scraper.target.searched, scraper.target.server = True, Server(100, 1, 500.0, parse_url(endpoint.url))
    assert scraper.poll().engines
    scraper.target.server = Server(200, 2, 900.0, parse_url(endpoint.url))
    assert scraper.poll().refused and "not the watched process" in scraper.trouble.reason


def test_credentials_are_sent_and_never_shown(endpoint):
    scraper = Scraper(endpoint.url.replace("//", "//me:s%40cret€@"))
    endpoint.fault = "500"
    scraper.poll()
    assert endpoint.last_headers["Authorization"] == f"Basic {base64.b64encode('me:s@cret€'.encode()).decode()}"
    assert "cret" not in scraper.trouble.reason


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_https_on_loopback_with_a_certificate_for_another_name():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("llm.example").configure_cert(context)
    with MetricsEndpoint() as endpoint:
        endpoint.start(context)
        assert Scraper(endpoint.url.replace("http", "https")).poll().engines
        plain = Scraper(endpoint.url)
        assert isinstance(plain.poll(), ScrapeFailed) and plain.trouble


def answer_once(listener, answer):
    def serve():
        with listener, listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(answer)

    listener.listen()
    threading.Thread(target=serve, daemon=True).start()


@pytest.mark.parametrize(
    ("answer", "state"),
    [(b"", "waiting"), (b"SSH-2.0\r\n", "down"), (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nvllm:", "down")],
    ids=["a port forwarder with nothing behind it", "not HTTP", "cut short"],
)
def test_other_things_on_the_port(answer, state):
    listener = socket.create_server(("127.0.0.1", 0))
    scraper = Scraper(f"127.0.0.1:{listener.getsockname()[1]}")
    answer_once(listener, answer)
    assert scraper.poll().refused == (state == "waiting") and scraper.trouble.state == state


def test_a_kept_connection_that_is_closed_under_a_request_is_no_failure():
    body = exposition().encode()

    def serve():
        with listener:
            for _ in range(3):
                with listener.accept()[0] as connection:
                    connection.recv(4096)
                    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
                    connection.recv(4096)

    listener = socket.create_server(("127.0.0.1", 0))
    scraper = Scraper(f"127.0.0.1:{listener.getsockname()[1]}")
    threading.Thread(target=serve, daemon=True).start()
    assert scraper.poll().engines and scraper.poll().engines and scraper.trouble is None


def test_a_unix_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("vllm.sock")
    answer_once(listener, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n")
    assert read_body(Address(unix_socket="vllm.sock").client().open("/metrics", 60), 9) == b"ok"


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("localhost:8001", "http://localhost:8001"),
        ("http://0.0.0.0:8000/v1/", "http://127.0.0.1:8000"),
        ("http://[::1]:8000/metrics", "http://[::1]:8000"),
        ("https://gateway.example/llama/v1", "https://gateway.example:443/llama"),
    ],
)
def test_urls_as_people_paste_them(url, meant):
    assert str(parse_url(url)) == meant


@pytest.mark.parametrize(
    "url",
    ["8000", "ftp://host", "http://", "http://host:99999", "http://me:secret@host:x", "http://a b", "http://[::1"],
)
def test_bad_urls_are_refused(url):
    with pytest.raises(UserError, match="not an HTTP address") as refusal:
        parse_url(url)
    assert "secret" not in str(refusal.value)
