"""Playing a story into a daemon: all but its last seconds at once, as the past."""

import contextlib
import logging
import tempfile
import threading
import time
from collections import deque
from dataclasses import replace

from oomwatch.daemon import service, slot
from oomwatch.daemon.clock import SteadyClock
from oomwatch.daemon.monitor import STEP_SECONDS, Monitor
from oomwatch.daemon.place import Place
from oomwatch.daemon.settings import Settings
from oomwatch.demo.stories import STORIES
from oomwatch.records.observation import GpuSurvey, Observation, SourceState, shifted
from oomwatch.records.vocabulary import SourceName
from oomwatch.server.listener import bind

logger = logging.getLogger(__name__)

# This much plays in real time, so that the page is up before the failure.
LIVE_SECONDS = 3


def play(name: str, listen: str) -> None:
    """Play a story, and serve its page until a signal comes."""
    service.prepare_process()
    listener = bind(listen)
    story, clock = STORIES[name], SteadyClock()
    logger.info("%s", story.notice)
    logger.info("other stories: %s", ", ".join(f"--story {other}" for other in STORIES if other != name))
    shape, observations = story.read()
    began = clock.now() + LIVE_SECONDS - observations[-1].time
    script = deque(shifted(observation, began) for observation in observations)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="oomwatch-demo-"))
        settings = Settings("", folder, public_url=service.address_of(listener))
        place = Place(settings)
        store = stack.enter_context(slot.open_store(settings))
        # The line of JSON is for log collectors, and would only bury the demo's few lines.
        notifier = stack.enter_context(service.notifying(settings, store, place, lines=False))
        monitor = Monitor(
            store,
            notifier.publish,
            clock,
            place,
            provenance=story.provenance,
            notice=story.notice,
            began=began,
            shape_of=lambda _model: shape,
        )
        monitor.source_states = lambda: _source_states(playing=bool(script))
        service.stop_on_signals(monitor)
        _catch_up(monitor, script, began)
        threading.Thread(target=_play_on, args=(monitor, script), name="replay", daemon=True).start()
        stack.enter_context(service.serving(monitor, listener, token=None))
        monitor.run()


def _catch_up(monitor: Monitor, script: deque[Observation], now: float) -> None:
    while (now := now + STEP_SECONDS) < monitor.clock.now():
        while script and script[0].time <= now:
            monitor.inbox.put(script.popleft())
        monitor.step(now)


def _play_on(monitor: Monitor, script: deque[Observation]) -> None:
    last_polls = {type(observation): observation for observation in script}
    while script:
        time.sleep(max(0, script[0].time - monitor.clock.now()))
        monitor.inbox.put(script.popleft())
    # The simulated GPU stays as the story left it.
    while survey := last_polls.get(GpuSurvey):
        time.sleep(1)
        monitor.inbox.put(replace(survey, time=monitor.clock.now()))


def _source_states(playing: bool) -> list[SourceState]:
    names: tuple[SourceName, ...] = ("vllm_metrics", "process", "log")
    ended = "the server in this story has exited"
    states = [SourceState(name, "up") if playing else SourceState(name, "waiting", ended) for name in names]
    return [SourceState("nvml", "up"), *states]
