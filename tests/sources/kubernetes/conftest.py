import os
import time
from unittest import mock

import pytest

from oomwatch.records.observation import LogChunk, PodSurvey
from oomwatch.sources.kubernetes import WatchedPod
from oomwatch.sources.kubernetes.api import own_namespace
from oomwatch.sources.source import Unavailable
from tests.support.kubernetes import CONTAINER, POD, FakeCluster, without_cluster


class Clock:
    now = 1_800_000_000.25

    def __call__(self):
        return self.now


class Sidecar:
    """Both sources, polled in turn on a clock that moves only with the polls."""

    def __init__(self, cluster, cursor=None, container=CONTAINER, pod=POD):
        self.clock = cluster.clock
        self.sources = WatchedPod(own_namespace(), pod, container).sources(cursor, self.clock)
        self.observations, self.problems = [], {}

    def poll(self):
        for source in self.sources:
            try:
                source.poll(self.observations.append)
                self.problems[source.name] = None
            except Unavailable as problem:
                self.problems[source.name] = problem

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, (self.story, self.problems)
            # Time stands still while a dead run's log is on its way, so a busy machine can't make it late.
            reading = self.sources[-1]._reading
            self.clock.now += 0 if reading and reading.run.ended else 0.1
            self.poll()
            time.sleep(0.003)

    def run_for(self, seconds):
        end = self.clock.now + seconds
        self.until(lambda: self.clock.now >= end)

    def until_read(self, text):
        self.until(lambda: text in self.story)

    def until_terminated(self, count=1):
        self.until(lambda: len(self.terminations) >= count)
        return self.terminations[count - 1]

    def state(self, name):
        problem = self.problems.get(name, Unavailable("not polled", state="waiting"))
        return problem.state if problem else "up"

    @property
    def chunks(self):
        return [one for one in self.observations if isinstance(one, LogChunk)]

    @property
    def surveys(self):
        return [one for one in self.observations if isinstance(one, PodSurvey)]

    @property
    def terminations(self):
        return [survey.termination for survey in self.surveys if survey.termination]

    @property
    def story(self):
        """The log, with a line for each termination."""
        return "".join(
            one.data.decode() if isinstance(one, LogChunk) else f"<exit {one.termination.exit_code}>\n"
            for one in self.observations
            if isinstance(one, LogChunk) or getattr(one, "termination", None)
        )


@pytest.fixture
def cluster(tmp_path):
    with (
        FakeCluster(tmp_path, Clock()) as cluster,
        mock.patch.dict(os.environ, without_cluster(os.environ) | cluster.env, clear=True),
    ):
        yield cluster


@pytest.fixture
def new_sidecar(cluster):
    return lambda **options: Sidecar(cluster, **options)


@pytest.fixture
def sidecar(cluster, new_sidecar):
    """Following a running container that has written one line."""
    sidecar = new_sidecar()
    cluster.start()
    cluster.write("first\n")
    sidecar.until_read("first\n")
    return sidecar
