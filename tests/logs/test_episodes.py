import pytest

from oomwatch.engine.logs.clock import clock_of
from oomwatch.records.machine import Workload
from tests.support.logs import ACCESS, crash, failures, logged, only_failure, read, serving, stamp, stats


def preempted(second, so_far):
    text = f"Sequence group 7 is preempted by PreemptionMode.RECOMPUTE mode because there is not enough KV cache space. total_num_cumulative_preemption={so_far}"
    return logged(text, second, None, "WARNING")


@pytest.mark.parametrize("between", ["", ACCESS * 1500], ids=["together", "far apart"])
def test_an_episode_is_one_failure_with_its_worst_figures(between):
    lines = [
        stats(50, 95, 3),
        stats(60, 80, 9),
        stats(70, 99, 5, extra="Deferred: 1 reqs, KV fetch: 1 waiting to start, 2 in progress, Preemptions: 2, "),
        stats(80, 92, 30),
        stats(90),
    ]
    failure = only_failure(between + between.join(lines))
    assert (failure.kind, failure.fatal, failure.workload) == ("kv_pressure", False, Workload(4, 30, 0.99, 2))
    assert "KV cache usage" in failure.evidence[0].text


@pytest.mark.parametrize(
    "lines",
    [
        [stats(50, 99, 0), stats(60, 99, 0), stats(70, 99, 0)],
        [stats(50, 40, 80), stats(60, 40, 90), stats(70, 40, 99)],
        [stats(50, 95, 3), stats(60, 50, 0), stats(70, 95, 3), stats(80)],
        [stats(50, 95, 3), stats(55, 95, 3), stats(60)],
    ],
    ids=["full with nobody waiting", "waiting with room", "two blips", "five seconds"],
)
def test_near_misses(lines):
    assert failures("".join(lines)) == []


@pytest.mark.parametrize("before", ["", ACCESS * 1500], ids=["at the head", "deep in the log"])
def test_a_prompt_that_quotes_a_stats_line_is_no_pressure(before):
    quoted = logged(f"Received request a: prompt: {stats(50, 99, 9, extra='Preemptions: 3, ')!r}, lora_request: None.")
    assert failures(before + quoted) == []


def test_the_latest_stats_of_a_long_quiet_log_reach_the_failure():
    [run], _ = read(serving() + "".join(stats(second) for second in range(50, 4000)) + crash(4000))
    assert [line.clock - run.stats[-1].clock for line in run.stats] == list(range(-359, 1))
    assert run.stats[-1].clock == clock_of(stamp(3999))


def test_one_full_engine_among_idle_ones_counts():
    lines = [stats(second, 95 * (engine == 1), 3, engine=engine) for second in (50, 60) for engine in range(3)]
    assert only_failure("".join(lines) + stats(70, engine=1)).workload == Workload(4, 3, 0.95)


def test_the_fewest_running_are_those_at_a_full_pool():
    lines = stats(50, 95, 3, running=9) + stats(60, 75, 3, running=2) + stats(70, 99, 3, running=5) + stats(80)
    assert only_failure(lines).figures.fewest_running == 5


@pytest.mark.parametrize(("usage", "fewest"), [(88, 7), (30, None)])
def test_the_fewest_running_count_after_a_preemption_unless_the_pool_has_drained(usage, fewest):
    assert only_failure(stats(50, usage, 1, running=7, extra="Preemptions: 1, ")).figures.fewest_running == fewest


def test_a_quiet_minute_closes_an_episode():
    lines = [
        f"1970-01-01T00:{second // 60:02}:{second % 60:02}Z "
        + stats(second, 95 if second in (0, 10, 50, 200, 210) else 10, 3)
        for second in range(0, 300, 10)
    ]
    assert [(each.time, each.end) for each in failures("".join(lines))] == [(0, 50), (200, 210)]


def test_the_counts_of_an_episode_occurred_together():
    counts = [(120, 4), (90, 30), (40, 70), (31, 60)]
    failure = only_failure("".join(stats(10 * n, 99, waiting, running) for n, (running, waiting) in enumerate(counts)))
    assert (failure.workload.running, failure.workload.waiting, failure.figures.fewest_running) == (40, 70, 31)


def test_v0_counts_preemptions_in_its_warnings():
    first, second = failures(preempted(0, 1) + preempted(20, 51) + preempted(500, 101).replace(" by ", " in "))
    assert (first.workload.preemptions, second.workload.preemptions) == (51, 50)


@pytest.mark.parametrize("extra", ["", "Slowest step: 30.5 ms, "])
def test_v0_stats(extra):
    text = f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 9.0 tokens/s, {extra}Running: 2 reqs, Swapped: 1 reqs, Pending: 7 reqs, GPU KV cache usage: 99.0%, CPU KV cache usage: 3.0%."
    assert only_failure(f"INFO 03-04 10:00:00 metrics.py:1] {text}").workload == Workload(2, 8, 0.99)


def test_pressure_and_a_later_crash_are_both_reported():
    found = failures(serving() + stats(50, 95, 3) + stats(60, 95, 3) + crash())
    assert [(each.kind, each.fatal) for each in found] == [("kv_pressure", False), ("gpu_allocation", True)]


@pytest.mark.parametrize(("running", "extra", "episodes"), [(32, "", 0), (20, "", 1), (32, "Preemptions: 2, ", 1)])
def test_a_queue_behind_max_num_seqs_is_no_episode(running, extra, episodes):
    lines = "".join(stats(second, 95, 8, running, extra=extra) for second in range(50, 100, 10))
    assert len(failures(serving(arguments="'max_num_seqs': 32") + lines)) == episodes
