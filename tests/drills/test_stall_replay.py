"""A real vLLM whose worker was frozen twice, replayed with all its sources and with few."""

import functools
import lzma
from itertools import groupby

import pytest

from oomwatch.logs.parser import LogParser
from oomwatch.records.observation import LogChunk, ProcessSurvey, Scrape, ScrapeFailed
from oomwatch.sources.recording import read_recording
from oomwatch.tracking.explanation import explain_runs
from tests.drills import saved, stalls
from tests.support.analysis import Records


@functools.cache
def recording():
    with lzma.open(saved.path_of(stalls.RECORDED), "rt") as file:
        observations = read_recording(file, first_poll=0.3)
    # A daemon that has only the metrics goes on asking, and needs that to tell an end from a hiccup.
    return observations + [ScrapeFailed(observations[-1].time + second, refused=True) for second in range(1, 15)]


def spells(marks):
    """Return the first and last time of each stretch of true marks."""
    groups = (list(group) for holds, group in groupby(marks, key=lambda mark: mark[1]) if holds)
    return [(group[0][0], group[-1][0]) for group in groups]


@pytest.mark.parametrize("sources", [object, Scrape | ScrapeFailed, LogChunk], ids=["all", "metrics", "log"])
def test_the_warning_comes_in_time_and_lasts_as_long_as_the_worker_is_frozen(sources):
    surveys = [each for each in recording() if isinstance(each, ProcessSurvey)]
    frozen = spells((each.time, any(state.blocked == "stopped" for state in each.states)) for each in surveys)
    records, warned = Records(), []
    for second, observations in groupby(recording(), key=lambda each: int(each.time) + 1):
        for observation in observations:
            if isinstance(observation, sources):
                records.analysis.observe(observation)
        records.keep(records.analysis.advance(second))
        warned.append((second, records.analysis.stall_warning is not None))
    # The first freeze ends with the daemon's warning. By the metrics alone, it may have lasted just under a minute.
    count = len(spells(warned))
    assert len(frozen) == 2 and count in ((2,) if sources is object else (1, 2))
    for (stopped, went_on), (first, last) in zip(frozen[-count:], spells(warned), strict=True):
        assert 55 < first - stopped < stalls.WARNED_WITHIN_SECONDS and last < went_on + 15
        assert records.phase_at((stopped + first) / 2) == "unknown"
    (incident,) = records.incidents
    assert incident.summary.startswith("A stall came first: vLLM made no progress")
    assert ("Worker_TP0" in incident.summary) == (sources is object)


def test_its_log_alone_tells_of_the_stall():
    parser = LogParser(offline=True)
    parser.feed(b"".join(each.data for each in recording() if isinstance(each, LogChunk)))
    parser.finish()
    (report,) = explain_runs([*parser.take_finished(), parser.run], lambda model: None).reports
    assert report.incident.title.endswith("after a stall") and "4 requests running" in report.incident.summary
