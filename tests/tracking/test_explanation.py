"""`explain` and a daemon that has only the log give the same incidents on the same lines."""

import random

import pytest

from oomwatch.records.observation import LogChunk
from oomwatch.tracking.explanation import explain_runs
from tests.logs.test_episodes import preempted
from tests.support import logs
from tests.support.analysis import Records

EPOCH = 1000


def explained(pieces):
    runs, _ = logs.read("".join(text for _, text in pieces))
    return explain_runs(runs, lambda model: None).reports


def watched(pieces):
    """Each piece arrives at its second."""
    records = Records(EPOCH)
    for second, text in pieces:
        records.keep(records.analysis.advance(EPOCH + second - 0.25))
        records.analysis.observe(LogChunk(EPOCH + second, text.encode()))
        for later in (0, 2):
            records.keep(records.analysis.advance(EPOCH + second + later))
    records.keep(records.analysis.advance(EPOCH + pieces[-1][0] + 5, final=True))
    return records


def start(second, utilization=0.9):
    arguments = f"'gpu_memory_utilization': {utilization}"
    return [(second, logs.start(second, arguments)), (second + 38, logs.sized(second + 20) + logs.ready(second + 30))]


def load(rng, second):
    """Stats lines of one or two engines, whose pools tend to stay as they are, and last a line that shows room."""
    usages, pieces = [20] * rng.choice([1, 1, 2]), []
    for _ in range(rng.randrange(25)):
        second += rng.choice([5, 9, 10, 10, 10, 11, 70])
        usages = [rng.choice([usage, usage, 20, 80, 90, 99]) for usage in usages]
        text = ""
        for engine, usage in enumerate(usages):
            extra = "Preemptions: 2, " if rng.random() < 0.03 else ""
            rates = rng.choice([0, 900.0]), rng.choice([0, 50.0, 50.0])
            text += logs.stats(second, usage, rng.choice([0, 3, 7, 40]), rng.randint(1, 60), *rates, extra, engine)
        pieces.append((second, preempted(second, second) if rng.random() < 0.03 else text))
    return [*pieces, (second + 10, "".join(logs.stats(second + 10, engine=engine) for engine in range(2)))]


def story(rng):
    pieces, second = [], 0
    for _ in range(rng.randint(1, 3)):
        pieces += start(second, rng.choice([0.9, 0.95]))
        if rng.random() < 0.2:
            pieces[-1] = (second + 26, logs.sized(second + 20) + logs.refusal(second + 26))
        else:
            pieces += load(rng, second + 40)
            second = pieces[-1][0] + 5
            pieces.append((second, rng.choice([logs.crash(second), logs.SHUTDOWN, ""])))
        second = pieces[-1][0] + rng.choice([20, 300, 2000])
    return pieces


def essentials(incident):
    lines = [evidence.line for evidence in incident.evidence]
    verdict = (incident.cause, incident.fatal, incident.stage, incident.stamp, incident.fingerprint)
    return verdict, lines, incident.impact, incident.repeat.changed_flags, incident.fixes


@pytest.mark.parametrize("seed", range(60))
def test_the_daemon_and_explain_give_the_same_incidents(seed):
    pieces = story(random.Random(seed))
    saved = [essentials(report.incident) for report in explained(pieces)]
    assert [essentials(incident) for incident in watched(pieces).incidents] == saved


@pytest.mark.parametrize(
    ("usages", "generated", "episodes"),
    [
        ([95] * 7, 50.0, 1),
        ([95] + [80] * 12, 50.0, 0),
        ([95, 80, 95], 50.0, 1),
        ([95] * 2 + [80] * 9 + [95] * 2, 50.0, 2),
        ([95] * 7, 0.0, 1),
    ],
)
def test_an_episode_needs_ten_seconds_at_ninety_percent(usages, generated, episodes):
    lines = [(50 + 10 * n, logs.stats(50 + 10 * n, usage, 3, generated=generated)) for n, usage in enumerate(usages)]
    pieces = start(0) + lines
    assert len(explained(pieces)) == len(watched(pieces).incidents) == episodes


@pytest.mark.parametrize("seed", range(10))
def test_the_daemon_and_explain_draw_the_same_phases(seed):
    pieces = start(0) + load(random.Random(seed), 50) + load(random.Random(-seed), 900)
    pieces.append((end := pieces[-1][0] + 5, logs.crash(end)))
    timeline, records = explained(pieces)[-1].timeline, watched(pieces)
    # The middle of each line's interval, on the daemon's clock.
    times = [sample.time + timeline.step_seconds - 2 - timeline.end + EPOCH + end for sample in timeline.samples]
    assert [sample.phase for sample in timeline.samples] == [records.phase_at(time) for time in times]


@pytest.mark.parametrize(("running", "phase"), [(7, "kv_growth"), (8, "decode")])
def test_a_queue_behind_max_num_seqs_is_no_kv_growth(running, phase):
    lines = [(second, logs.stats(second, usage, 3, running, prompt=0)) for second, usage in ((50, 95), (60, 80))]
    pieces = [(0, logs.serving(arguments="'max_num_seqs': 8")), *lines, (65, logs.crash(65))]
    assert explained(pieces)[-1].timeline.samples[-1].phase == watched(pieces).phase_at(EPOCH + 55) == phase
