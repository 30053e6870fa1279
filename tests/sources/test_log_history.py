"""The layouts are those of systemd 252's journalctl, and of Docker's documentation. The lines are made up."""

import json
import time
from datetime import datetime, timedelta, timezone

import pytest

from oomwatch.sources.log_history import History
from oomwatch.sources.log_stamps import stamp_of

# Half an hour into a new year, in UTC.
NOW = datetime(2027, 1, 1, 0, 30, tzinfo=timezone.utc).timestamp()
EAST = timezone(timedelta(hours=5, minutes=30))


def utc(at):
    return datetime.fromtimestamp(at, timezone.utc)


def bare(at, text):
    return f"\x1b[1;36m(APIServer pid=7)\x1b[0;0m INFO {utc(at):%m-%d %H:%M:%S} [core.py:1] {text}"


EXACT = {
    "short-iso": lambda at, text: f"{utc(at).astimezone(EAST):%Y-%m-%dT%H:%M:%S%z} box vllm[7]: {text}",
    "short-iso-precise": lambda at, text: (
        f"{utc(at).astimezone(EAST).isoformat(timespec='microseconds')} box vllm[7]: {text}"
    ),
    "short-full": lambda at, text: f"{utc(at):%a %Y-%m-%d %H:%M:%S} UTC box vllm[7]: {text}",
    "short-unix": lambda at, text: f"{at:.6f} box vllm[7]: {text}",
    "json": lambda at, text: json.dumps({"MESSAGE": text, "__REALTIME_TIMESTAMP": str(int(at * 1e6))}),
    "docker": lambda at, text: f"{utc(at):%Y-%m-%dT%H:%M:%S.%f}000Z {text}",
    "compose": lambda at, text: f"vllm-1  | {utc(at):%Y-%m-%dT%H:%M:%S.%f}000Z {text}",
    "json-file": lambda at, text: json.dumps(
        {"log": text, "time": f"{utc(at):%Y-%m-%dT%H:%M:%S.%f}Z"}, separators=",:"
    ),
}
ZONELESS = {"cat": bare, "short": lambda at, text: f"{utc(at):%b %d %H:%M:%S} box vllm[7]: {text}"}
LAYOUTS = EXACT | ZONELESS
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def log(layout, *ages):
    return "".join(f"{layout(NOW - age, f'line of {age}')}\n" for age in ages).encode()


def sort(history, block, now=NOW):
    return [age for age, lines in history.sort(block, now) for _ in lines.splitlines()]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("age", [0, 3600, 200 * 86400])
def test_a_stamp_is_read(name, age):
    assert stamp_of(log(LAYOUTS[name], age), NOW) == (NOW - age, name in EXACT)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "INFO:     GET /health",
        "INFO 13-45 99:00:00 [a.py:1] x",
        "Feb 31 10:00:00 box a: b",
        "said 2027-01-01T00:00:00Z ",
    ],
)
def test_other_lines_have_no_stamp(line):
    assert stamp_of(line.encode(), NOW) is None


@every_layout
def test_a_replay_is_old_however_late_it_begins_and_what_follows_is_new(layout):
    history = History(None, NOW)
    history.note_wait(30)
    assert sort(history, log(layout, 86400, 3600, 60), NOW + 30) == ["old"] * 3
    history.note_wait(5)
    assert sort(history, log(layout, -35), NOW + 35) == ["new"]


@every_layout
def test_a_slow_replay_stays_old(layout):
    history = History(None, NOW)
    for age in range(1000, 0, -10):
        assert sort(history, log(layout, age)) == ["old"]
        history.note_wait(0.5)


@every_layout
def test_a_server_that_never_pauses_is_soon_new_in_any_zone(layout):
    history, zone = History(None, NOW), 7200 * (layout in ZONELESS.values())
    ages = sort(history, log(layout, 600 + zone))
    for tick in range(300):
        history.note_wait(0.01)
        ages += sort(history, log(layout, zone - tick / 100), NOW + tick / 100)
    assert ages[0] == "old" and ages[-50:] == ["new"] * 50


@every_layout
def test_a_writer_without_history_is_new_at_once(layout):
    assert sort(History(None, NOW - 20), log(layout, 1, 0)) == ["new"] * 2


def test_a_stamp_in_this_machines_zone_is_of_now_too(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "WEST+8")
        time.tzset()
        ages = [sort(History(None, NOW), log(bare, age))[0] for age in (0, 8 * 3600, 4 * 3600)]
    time.tzset()
    assert ages == ["new", "new", "old"]


@every_layout
@pytest.mark.parametrize("skipped", [0, 1])
def test_the_next_daemon_knows_what_was_read_even_within_one_second(layout, skipped):
    first = History(None, NOW)
    sort(first, log(layout, 7200, 600, 600))
    second = History(first.cursor, NOW)
    ages = sort(second, log(layout, *[7200, 600, 600, 600, 60][skipped:]))
    assert ages == ["seen", "seen", "seen", "old", "old"][skipped:]


def test_a_daemon_that_stops_during_a_replay_keeps_the_cursor():
    first = History(None, NOW)
    sort(first, log(bare, 7200, 600))
    second = History(first.cursor, NOW)
    sort(second, log(bare, 7200))
    assert second.cursor == first.cursor


@every_layout
@pytest.mark.parametrize("new_writer", [True, False])
def test_a_second_replay_gives_only_what_was_missed(layout, new_writer):
    history = History(None, NOW)
    sort(history, log(layout, 600, 60))
    history.note_wait(10)
    sort(history, log(layout, -10), NOW + 10)
    if new_writer:
        history.begin_replay(NOW + 30)
    assert sort(history, log(layout, 600, 60, -10, -20), NOW + 30) == ["repeated"] * 3 + ["new"]


@pytest.mark.parametrize(
    "lines", [b"Traceback (most recent call last):\nMemoryError\n", bare(NOW, "more").encode() + b"\n"]
)
def test_a_later_writer_that_replays_nothing_loses_nothing(lines):
    history = History(None, NOW)
    sort(history, log(bare, 0, 0))
    for age in ("new", "repeated"):
        history.begin_replay(NOW + 30)
        assert set(sort(history, lines, NOW + 30)) == {age}


def test_a_librarys_own_stamps_do_not_keep_a_bare_log_old():
    history, library = History(None, NOW), log(EXACT["docker"], 500)
    assert set(sort(history, library + log(bare, 400) + library)) == {"old"}
    history.note_wait(5)
    assert sort(history, log(bare, -5), NOW + 5) == ["new"]


def test_a_replay_may_begin_anywhere():
    history, whole = History(None, NOW), log(bare, *range(5000, 0, -1))
    sort(history, whole)
    history.begin_replay(NOW)
    assert set(sort(history, log(bare, *range(2500, 0, -1)))) == {"repeated"}


def test_a_clock_that_is_set_back_loses_no_line():
    docker, history = EXACT["docker"], History(None, NOW)
    assert sort(history, log(docker, 0)) + sort(history, log(docker, 3600, 3599), NOW - 3599) == ["new"] * 3
    history = History(None, NOW)
    assert sort(history, log(bare, 0, 3600, 3599)) == ["new"] * 3
