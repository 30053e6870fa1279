"""One start of a real vLLM under `oomwatch run`, on simulated GPUs of its own."""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from oomwatch.engine.cards import CARDS
from oomwatch.gpusim.__main__ import UNSIMULATED
from tests.support import real_vllm
from tests.support.daemon import OOMWATCH, Daemon, clean_env
from tests.support.install_vllm import home

RECORDER = [sys.executable, Path(__file__).with_name("recorder.py")]
# The daemon samples once a second, and revises a report for a few seconds more.
SETTLE_SECONDS = 3
EXIT_SECONDS = 120


@dataclass
class Outcome:
    # The server started, answered every request, and was still healthy.
    survived: bool
    # Oldest first.
    incidents: list
    status: int
    output: str
    # As it was before the last requests.
    timeline: dict | None
    # The recorder's events, with the requests' own beside them.
    events: list

    @property
    def verdicts(self):
        return [(incident["cause"], incident["phase"]) for incident in self.incidents]


class Attempt(contextlib.ExitStack):
    """What a drill's `before` and `load` act on.

    With `alone` there are no neighbours, as after freeing the GPU. `installed` is the bin folder of another oomwatch,
    which then builds and runs the simulation too.
    """

    def __init__(self, drill, folder, alone=False, recorded=False, installed=None):
        super().__init__()
        folder.mkdir()
        self.drill, self.folder, self._alone, self._installed = drill, folder, alone, installed
        self._recording = folder / "recording.jsonl" if recorded else None
        self._began, self._bursts, self._timeline = time.time(), [], None
        self.answers, self.environment, self.server, self.daemon = [], None, None, None

    def run(self, argv, port):
        with self:
            oomwatch = self._prepare_machine()
            if not self._alone:
                self.drill.before(self)
            if self._start(oomwatch, argv, port):
                self.drill.load(self)
            return self._finish()

    def neighbour(self):
        """Return `take(bytes)`, by which another process takes GPU memory. It returns whether that fitted."""
        return (lambda size: False) if self._alone else self.enter_context(real_vllm.neighbour(self.environment))

    def ask(self, prompt_tokens, max_tokens, count=1, **sampling):
        """Send prompts at once, after a pause that sets them apart on the timeline."""
        time.sleep(SETTLE_SECONDS)
        with contextlib.suppress(OSError):
            self._timeline = self.daemon.timeline(self._began)
        self._bursts.append(time.time())
        self.answers += self.server.complete(prompt_tokens, max_tokens, count, **sampling)

    def _prepare_machine(self):
        """Return the command that runs oomwatch on it."""
        drill = self.drill
        if not self._installed:
            machine = real_vllm.machine(drill.version, drill.card, drill.count, drill.pid_offset, **drill.variables)
            self.environment = self.enter_context(machine)
            return OOMWATCH
        cache = str(self.folder.with_name("cache"))
        self.environment = {**clean_env(), **real_vllm.SETTINGS, **drill.variables, "XDG_CACHE_HOME": cache}
        card = next(name for name, card in CARDS.items() if card == drill.card)
        options = ["--python", home(drill.version) / "bin/python", "--card", card, "--count", str(drill.count)]
        return [self._installed / "python", "-m", "oomwatch.gpusim", *options, "--", self._installed / "oomwatch"]

    def _start(self, oomwatch, argv, port):
        """Return whether it serves. Nothing tells oomwatch where vLLM listens: it must find out."""
        environment = {**self.environment, "RECORDED_COMMAND": json.dumps(argv)}
        command = [*RECORDER, self._recording] if self._recording else argv
        arguments = ["run", "--listen", "127.0.0.1:0", "--data-dir", self.folder / "data", "--", *command]
        options = {"command": oomwatch, "cwd": real_vllm.models_folder(), "start_new_session": True}
        self.daemon = Daemon(self.folder, arguments, environment, **options)
        self.enter_context(real_vllm.ended_afterwards(self.daemon.process))
        self.server = real_vllm.Server(self.daemon.wait_ready().process, port, self.drill.model)
        return self.server.wait_started()

    def _finish(self):
        time.sleep(SETTLE_SECONDS)
        healthy = self.server.is_healthy()
        if not healthy:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.daemon.process.wait(EXIT_SECONDS)
        status = self.daemon.stop()
        assert status != UNSIMULATED, self.daemon.err[-500:]
        events = [json.loads(line) for line in self._recording.read_text().splitlines()] if self._recording else []
        events = sorted([*events, *({"t": at, "burst": True} for at in self._bursts)], key=lambda event: event["t"])
        incidents = self.daemon.printed_incidents()
        return Outcome(healthy and all(self.answers), incidents, status, self.daemon.err, self._timeline, events)
