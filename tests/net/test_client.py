import base64

import pytest

from oomwatch.net.client import Client, NoAnswer
from tests.support.webhook import WebhookReceiver


def origin(receiver):
    return receiver.url.partition("/hooks")[0]


@pytest.mark.parametrize(
    ("ending", "path", "target"),
    [
        ("", "", "/"),
        ("?key=a%20b#part", "", "/?key=a%20b"),
        ("/hook/", "", "/hook/"),
        ("", "/metrics", "/metrics"),
        ("/llama", "/log?since=1%3A2", "/llama/log?since=1%3A2"),
    ],
)
def test_the_target_is_the_urls_own_with_the_path_added(ending, path, target):
    with WebhookReceiver() as receiver:
        Client(origin(receiver) + ending).open(path, 60, body=b"{}").close()
    assert [request.path for request in receiver.requests] == [target]


def test_the_server_and_the_proxy_each_get_their_own_credentials(monkeypatch):
    with WebhookReceiver() as proxy:
        monkeypatch.setenv("http_proxy", origin(proxy).replace("http://", "via:p%40ss@"))
        monkeypatch.setenv("no_proxy", "")
        Client("http://me:secret@receiver.invalid/hook", proxy=True).open("", 60, body=b"{}").close()
    (request,) = proxy.requests
    sent = [base64.b64decode(request.headers[name].split()[1]) for name in ("Authorization", "Proxy-Authorization")]
    assert (request.path, sent) == ("http://receiver.invalid/hook", [b"me:secret", b"via:p@ss"])


@pytest.mark.parametrize("proxy", ["http://127.0.0.1:port", "socks5://127.0.0.1:1"])
def test_a_proxy_that_cannot_be_used_is_named(monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(NoAnswer, match="proxy"):
        Client("http://receiver.invalid/hook", proxy=True).open("", 60, body=b"{}")
