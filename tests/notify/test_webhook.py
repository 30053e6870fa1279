import io
import json
import logging
import socket
import time
from contextlib import contextmanager
from email.utils import formatdate

import pytest

from oomwatch.notify import notifier as notifier_module
from oomwatch.notify import schedule, webhook
from oomwatch.notify.notifier import Notifier
from oomwatch.notify.schedule import Schedule
from oomwatch.notify.webhook import post
from oomwatch.records.batch import Batch
from oomwatch.records.codec import to_json
from oomwatch.records.postmortem import PostMortem
from oomwatch.store.store import Store
from tests.support import reports, vllm_log
from tests.support.daemon import Rig, eventually
from tests.support.webhook import SECRET, WebhookReceiver


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(schedule, "FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(notifier_module, "FILE_FORMATS", {})


class Daemon:
    def __init__(self, store, url, webhook_format="json", **options):
        self.store, self.output = store, io.StringIO()
        receivers = [webhook.webhook(url, webhook_format)] if url else []
        self.notifier = Notifier(store, receivers=receivers, out=self.output, err=self.output, **options)

    def record(self, id="a", **fields):
        report = PostMortem(reports.incident(id=id, **{"time": time.time()} | fields))
        self.store.write(Batch(reports=[report]))
        return report

    def announce(self, id="a", first=True, **fields):
        report = self.record(id, **fields)
        self.notifier.publish(report, first)
        return report.incident


@contextmanager
def daemon(folder, url, closing_seconds=30, **options):
    with Store.open(folder) as store:
        running = Daemon(store, url, **options)
        yield running
        running.notifier.close(closing_seconds)
    assert SECRET not in running.output.getvalue()
    assert all(SECRET.encode() not in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def summary(receiver):
    return [(body["id"], body["grouped"]) for body in receiver.delivered]


def test_the_incident_is_posted_once_with_its_link(tmp_path):
    with (
        WebhookReceiver() as receiver,
        daemon(tmp_path, receiver.url, public_url=lambda: "https://ops.test/a") as running,
    ):
        incident = running.announce(provenance="simulated")
        eventually(lambda: receiver.delivered)
        running.announce(first=False, summary="More is known.")
        running.notifier.close(30)
    link = "https://ops.test/a/api/v1/incidents/a/report?format=html"
    assert receiver.delivered == [to_json(incident) | {"report_url": link, "grouped": 1}]
    assert receiver.requests[0].headers["Content-Type"] == "application/json"


def test_slack_s_format_and_credentials_in_the_url(tmp_path):
    with WebhookReceiver() as receiver:
        url = receiver.url.replace("//", "//me:p%40ss@") + "?key=1"
        with daemon(tmp_path, url, webhook_format="slack") as running:
            incident = running.announce()
    (request,) = receiver.requests
    assert request.body["blocks"][0]["text"]["text"] == incident.title
    assert (request.path, request.headers["Authorization"]) == (f"/hooks/{SECRET}?key=1", "Basic bWU6cEBzcw==")


def test_failures_are_retried_with_growing_waits_and_noted_once(tmp_path):
    with WebhookReceiver(500, "drop", 503, 408) as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce()
    times = [request.time for request in receiver.requests]
    assert summary(receiver) == [("a", 1)] and len(times) == 5
    assert all(times[attempt + 1] - times[attempt] >= 0.02 * 2**attempt for attempt in range(4))
    assert len({request.headers["Idempotency-Key"] for request in receiver.requests}) == 1
    output = running.output.getvalue()
    assert output.count("the webhook failed") == 1 and "HTTP 500" in output and "delivering again" in output


def test_a_hanging_receiver_delays_nothing_else(tmp_path):
    with WebhookReceiver("hang") as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce("a")
        eventually(lambda: receiver.requests)
        running.announce("b", fingerprint="other")
        eventually(lambda: running.output.getvalue().count('"oomwatch_incident"') == 2)
        receiver.released.set()
    assert sorted(summary(receiver)) == [("a", 1), ("b", 1)]


def test_a_hanging_receiver_is_timed_out(monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.2)
    with WebhookReceiver("hang") as receiver:
        assert post(receiver.url, {}, "key").reason == "the receiver didn't finish its answer in 0.2 s"


def test_retry_after_holds_back_every_message(tmp_path):
    with WebhookReceiver((429, {"Retry-After": "1"})) as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce("a")
        running.announce("b", fingerprint="other")
    assert sorted(summary(receiver)) == [("a", 1), ("b", 1)]
    assert receiver.requests[1].time - receiver.requests[0].time >= 1


def test_retry_after_may_be_a_date_or_nonsense():
    headers = [formatdate(time.time() + 1000, usegmt=True), "soon", "-5", "9" * 400]
    with WebhookReceiver(*[(503, {"Retry-After": header}) for header in headers]) as receiver:
        waits = [post(receiver.url, {}, "key").retry_after for _ in headers]
    assert 900 < waits[0] <= 1000 and waits[1:3] == [None, None]
    box = Schedule()
    box.add("a", "f", 0)
    box.failed(box.groups["f"], 0, retry_after=waits[3])
    assert box.next_due()[1] <= schedule.MAX_RETRY_AFTER_SECONDS


@pytest.mark.parametrize("status", [404, 307])
def test_a_refusal_is_given_up_and_a_redirect_not_followed(tmp_path, status):
    refusals = [(status, {"Location": "/elsewhere"})] * schedule.MAX_REFUSALS
    with WebhookReceiver(*refusals) as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce("a")
        eventually(lambda: f"gave up sending incident a to the webhook (HTTP {status})" in running.output.getvalue())
        running.announce("b")
    assert summary(receiver) == [("b", 1)]
    assert {request.path for request in receiver.requests} == {f"/hooks/{SECRET}"}


def test_an_undelivered_message_survives_a_restart_and_a_delivered_one_is_not_repeated(tmp_path):
    with socket.socket() as closed, WebhookReceiver() as receiver:
        closed.bind(("127.0.0.1", 0))
        with daemon(tmp_path, f"http://127.0.0.1:{closed.getsockname()[1]}/{SECRET}", closing_seconds=0) as running:
            running.announce()
            eventually(lambda: "(the receiver refuses connections)" in running.output.getvalue())
        for _ in range(2):
            with daemon(tmp_path, receiver.url):
                pass
    assert summary(receiver) == [("a", 1)]


def test_an_incident_stored_just_before_a_kill_is_sent_but_none_from_before_the_webhook(tmp_path):
    with WebhookReceiver() as receiver:
        with daemon(tmp_path, None) as running:
            running.announce("earlier", fingerprint="other")
        with daemon(tmp_path, receiver.url) as running:
            running.record("unannounced")
        with daemon(tmp_path, receiver.url):
            pass
    assert summary(receiver) == [("unannounced", 1)]


def test_a_crash_loop_is_grouped_across_restarts(tmp_path, monkeypatch):
    with WebhookReceiver() as receiver:
        for number in range(4):
            with daemon(tmp_path, receiver.url) as running:
                running.announce(f"loop{number}")
        with daemon(tmp_path, receiver.url) as running:
            running.announce("different", fingerprint="other")
        assert summary(receiver) == [("loop0", 1), ("different", 1)]
        monkeypatch.setattr(schedule, "QUIET_SECONDS", 0.05)
        with daemon(tmp_path, receiver.url):
            pass
    assert summary(receiver)[2:] == [("loop3", 3)]


def test_a_real_daemon_killed_in_mid_delivery_delivers_after_its_restart(tmp_path):
    with Rig(tmp_path) as rig, WebhookReceiver("hang") as receiver:
        options = ("--webhook-url", receiver.url, "--public-url", "https://ops.test")
        killed = rig.watch(*options)
        rig.write_log(vllm_log.start_up(1000, "11:00:00") + vllm_log.prefill_oom(1000, "11:00:30"))
        eventually(lambda: receiver.requests)
        killed.kill()
        restarted = rig.watch(*options)
        (message,) = eventually(lambda: receiver.delivered)
        assert message["id"] == receiver.requests[0].body["id"]
        assert message["title"] in restarted.text(message["report_url"].removeprefix("https://ops.test"))
        assert SECRET not in killed.err + killed.out + restarted.err + restarted.out + restarted.text("/api/v1/status")


def test_a_changed_verdict_is_sent_again(tmp_path):
    with WebhookReceiver() as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce(cause="killed")
        eventually(lambda: receiver.delivered)
        running.announce(first=False, cause="host_memory")
    assert [body["cause"] for body in receiver.delivered] == ["killed", "host_memory"]


def test_a_damaged_memo_is_ignored(tmp_path):
    with Store.open(tmp_path) as store:
        store.write(Batch(memos={"webhook": json.dumps({"outbox": 7})}))
    with WebhookReceiver() as receiver, daemon(tmp_path, receiver.url) as running:
        running.announce()
    assert summary(receiver) == [("a", 1)]


def test_no_failure_logs_the_url(caplog):
    caplog.set_level(logging.DEBUG)
    with WebhookReceiver((500, {"bad header": "x"})) as receiver:
        failures = [post(url, {}, "key") for url in (receiver.url, receiver.url.replace("http", "https"))]
    assert [failure.reason for failure in failures] == [
        "HTTP 500",
        "the receiver has a TLS certificate or handshake that failed",
    ]
    assert SECRET not in caplog.text


def test_the_environment_s_proxy_is_used_except_for_loopback(monkeypatch):
    with WebhookReceiver() as proxy, WebhookReceiver() as local:
        monkeypatch.setenv("http_proxy", proxy.url.partition("/hooks")[0])
        monkeypatch.setenv("no_proxy", "")
        assert post("http://receiver.invalid/hook", {}, "key") is post(local.url, {}, "key") is None
    assert [request.path for request in proxy.requests] == ["http://receiver.invalid/hook"]


def test_the_outbox_is_bounded_and_back_off_has_a_ceiling():
    box = Schedule()
    for number in range(1000):
        box.add(str(number), str(number), 0)
    assert (len(box.groups), len(box.known)) == (schedule.MAX_GROUPS, schedule.MAX_KNOWN)
    group = box.groups["999"]
    assert [box.failed(group, 0) for _ in range(schedule.MAX_ATTEMPTS)][-2:] == [True, False]
    assert group.due == schedule.LAST_RETRY_SECONDS


def test_a_clock_set_back_between_two_daemons_lengthens_no_wait():
    box = Schedule()
    box.add("a", "f", 0)
    box.delivered(box.groups["f"], 1, 0)
    box.add("b", "f", 1)
    box.resume(shift=1e9, now=50)
    assert box.next_due()[1] == 50 + schedule.QUIET_SECONDS
