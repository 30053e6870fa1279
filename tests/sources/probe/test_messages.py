import json
import time

import pytest

from oomwatch.sources.probe.messages import TurnedOff, read_message

NOW = 5000.0


def steps(sent=None, step=(), **changes):
    sent = time.monotonic() if sent is None else sent
    largest = [{"time": sent - 0.25, "seconds": 0.1, "work": "prefill", **dict(step)}]
    figures = {"count": 1, "prefill_seconds": 0.1, "decode_seconds": 0, "resident_bytes": 1, "reserved_bytes": 2}
    fields = {"kind": "steps", "time": sent, "start": sent - 0.5, "worker": {"pid": 7}, "largest": largest}
    return json.dumps({**fields, **figures, **changes}).encode()


@pytest.mark.parametrize(("sent", "expected"), [(9980, NOW - 20), (20_000, NOW), (1, NOW)])
def test_a_message_keeps_its_age_unless_the_worker_has_another_clock(monkeypatch, sent, expected):
    monkeypatch.setattr(time, "monotonic", lambda: 10_000)
    found = read_message(steps(sent), NOW)
    assert (found.time, found.start, found.largest[0].time) == (expected, expected - 0.5, expected - 0.25)


@pytest.mark.parametrize(
    "data",
    [
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"kind": []}',
        b'{"kind": "newer"}',
        steps()[:-9],
        steps(count=-1),
        steps(count="many"),
        steps(start=1e12),
        steps(time=float("nan")),
        steps(time="nan"),
        steps(decode_seconds=float("inf")),
        steps(prefill_seconds=1e9),
        steps(worker={"pid": 7, "uuid": "x" * 1000}),
        steps(worker={"pid": 7, "rank": -1}),
        steps(step={"work": "sleep"}),
        steps(step={"forward_bytes": -5}),
        steps(largest=json.loads(steps())["largest"] * 5),
    ],
    ids=lambda _: "",
)
def test_what_the_probe_would_never_send_is_refused(data):
    with pytest.raises(ValueError):
        read_message(data, NOW)


def test_lists_texts_and_numbers_are_cut():
    request = {"id": "x" * 1000, "prompt_tokens": 10**100, "top_p": float("nan"), "newer_field": 1}
    requests = read_message(steps(step={"requests": [request] * 20}), NOW).largest[0].requests
    assert [(len(each.id), each.prompt_tokens, each.top_p) for each in requests] == [(200, 2**50, None)] * 8
    off = json.dumps({"kind": "off", "reason": "a\x1b\nb" + "c" * 1000}).encode()
    assert read_message(off, NOW) == TurnedOff("ab" + "c" * 196)


def test_a_secret_in_an_id_is_left_out():
    found = read_message(steps(step={"requests": [{"id": "cmpl-Bearer sk-" + "a1B2" * 10}]}), NOW)
    assert "a1B2" not in found.largest[0].requests[0].id
