"""One run of the watched server, from process start to exit, from all sources together."""

import copy
from collections import deque
from dataclasses import dataclass, field

from oomwatch.engine.command import parse_command
from oomwatch.engine.flags import effective_int
from oomwatch.engine.metrics import flags_in_effect, pinned_pool_bytes, pool_tokens
from oomwatch.engine.redaction import memory_env, redact_argv
from oomwatch.engine.replica import is_headless, replica_of
from oomwatch.logs.pastes import add_command
from oomwatch.records.case import Case
from oomwatch.records.failure import Failure
from oomwatch.records.incident import Event
from oomwatch.records.launch import ContainerCommand, Launch, StartupMemory
from oomwatch.records.observation import ProcessExit, Scrape, Termination
from oomwatch.records.run import Run
from oomwatch.records.vocabulary import Phase, Stage
from oomwatch.tracking.forecasts import Forecaster
from oomwatch.tracking.headless import HeadlessLoad
from oomwatch.tracking.probed_failure import key_of
from oomwatch.tracking.probed_run import ProbedRun
from oomwatch.tracking.serving import Serving
from oomwatch.tracking.work import Pool

# A load that shows no progress for this long is more likely on another port, or has died unseen.
LONGEST_SILENT_LOAD_SECONDS = 3600
# A headless node, or an application that embeds vLLM, may never say that its load is over.
LONGEST_WARM_UP_SECONDS = 300
READY_LAG_SECONDS = 2
# A stop signal explains an end this long after it. One that was ignored, as under nohup, must not explain all.
LONGEST_STOP_SECONDS = 600
# A signal to the whole group may end a worker a moment before word of it arrives.
STOP_LAG_SECONDS = 0.5
# A server that stops closes its port, and finishes its requests. Kubernetes gives it this long by default.
LONGEST_DRAIN_SECONDS = 30


@dataclass(slots=True)
class Ending:
    """The signs that a run is over. Whether that was a failure is judged once they have come in."""

    time: float
    exits: list[ProcessExit] = field(default_factory=list)
    termination: Termination | None = None
    # It answers, and says that its engine is dead.
    unhealthy: bool = False
    # Its port closed, or another start took its place.
    gone: bool = False
    # It went on working, so this was no end after all.
    outlived: bool = False

    @property
    def is_only_logged(self) -> bool:
        return not (self.exits or self.termination or self.unhealthy or self.gone)

    @property
    def server_exited(self) -> bool:
        return self.termination is not None or any(exit.member.role == "server" for exit in self.exits)


@dataclass(slots=True)
class Outage:
    """The time between two starts that served, in the backlog. The runs that ended in it share it."""

    recovery: Event | None = None


@dataclass(slots=True, eq=False)
class ServerRun:
    began: float
    serving: Serving
    # The last launch before this one that reached serving.
    last_good: Launch | None = None
    forecaster: Forecaster = field(default_factory=Forecaster)
    probe: ProbedRun = field(default_factory=ProbedRun)
    headless_load: HeadlessLoad = field(default_factory=HeadlessLoad)
    # Over before anything watched it: known from a saved log, the backlog or Kubernetes alone.
    historical: bool = False
    outage: Outage = field(default_factory=Outage)
    pid: int | None = None
    members: set[int] = field(default_factory=set)
    engine_seen: bool = False
    # Its process or its container is known to run, or its start-up lines came in live.
    running: bool = False
    restart_count: int | None = None
    run: Run | None = None
    command: Launch | None = None
    container: ContainerCommand | None = None
    scrape: Scrape | None = None
    # The load's latest stage, and since when.
    stage: tuple[Stage, float] | None = None
    loading_at: float | None = None
    served_at: float | None = None
    refused_since: float | None = None
    stop_requested_at: float | None = None
    # The backlog ends in a failure, and nothing has shown yet that this is another server than the one that failed.
    may_have_failed_earlier: bool = False
    ending: Ending | None = None
    # The keys of the logged failures, and of the probe's OOMs, that were reported.
    reported: set[str] = field(default_factory=set)
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=20))

    @property
    def is_api_server(self) -> bool:
        """Rather than an application that embeds vLLM, or a command that has nothing to do with it."""
        return self.scrape is not None or bool(self.command and self.command.argv)

    @property
    def is_headless(self) -> bool:
        """It works for another node's API server, and no URL was given that answers for it."""
        launches = (self.command, self.run.launch if self.run else None)
        return self.scrape is None and any(launch and is_headless(launch) for launch in launches)

    @property
    def began_to_load(self) -> bool:
        return self.engine_seen or bool(self.run and (self.run.stage or self.run.serving))

    @property
    def logged_stop(self) -> bool:
        return self.run is not None and self.run.stopping

    def note_stop_request(self, time: float) -> None:
        """Stopping a server that has already failed doesn't undo the failure."""
        if self.ending is None or (self.stop_requested_at is None and time - self.ending.time < STOP_LAG_SECONDS):
            self.stop_requested_at = time

    def note_reported(self, case: Case) -> None:
        """The log and the probe may tell of one failure."""
        self.reported.add(case.failure.key)
        if case.probe and case.probe.oom:
            self.reported.add(key_of(case.probe.oom))

    def ended_before(self, time: float) -> bool:
        return self.ending is not None and self.ending.time < time

    def was_asked_to_stop(self, by: float) -> bool:
        return self.stop_requested_at is not None and by - self.stop_requested_at < LONGEST_STOP_SECONDS

    @property
    def logged_failure(self) -> Failure | None:
        return (self.run.fatal_failure or self.lost_leader) if self.run else None

    @property
    def lost_leader(self) -> Failure | None:
        """On the leader the same line only follows from the end of its own first rank."""
        replica = replica_of(self.launch()) if self.run and self.run.lost_leader else None
        return self.run.lost_leader if self.run and replica and (replica.node_rank or replica.headless) else None

    def phase_outside_serving(self, now: float) -> Phase | None:
        """None while it serves."""
        if self.ending:
            return "down"
        if self.served_at is not None:
            closed_for = now - self.refused_since if self.scrape and self.refused_since is not None else 0
            return "down" if closed_for > (2 if self.pid is None else LONGEST_DRAIN_SECONDS) else None
        refused = self.refused_since is not None
        if not self.running:
            return "down" if refused else "unknown"
        logged_serving = self.run.serving and not self.just_became_ready(now) if self.run else None
        has_no_port = refused or self.is_headless
        if (logged_serving is False or (has_no_port and not logged_serving)) and self._may_still_load(now):
            self.loading_at = now
            return "load"
        return "unknown"

    def just_became_ready(self, now: float) -> bool:
        """A headless node's last line comes with its pool, whose rise the GPU shows a moment later."""
        said_at = self.run.served.time if self.run and self.run.served and self.is_headless else None
        return said_at is not None and now - said_at < READY_LAG_SECONDS

    def _may_still_load(self, now: float) -> bool:
        if self.run is None or self.run.stage is None:
            return now - self.began < (LONGEST_WARM_UP_SECONDS if self.is_headless else LONGEST_SILENT_LOAD_SECONDS)
        if self.stage is None or self.stage[0] != self.run.stage:
            self.stage = (self.run.stage, now)
        may_be_over = self.run.stage == "warmup" and not self.is_api_server
        may_be_over |= self.run.stage not in ("init", "weights") and self.is_headless
        return now - self.stage[1] < (LONGEST_WARM_UP_SECONDS if may_be_over else LONGEST_SILENT_LOAD_SECONDS)

    def launch(self) -> Launch:
        """The log's account, completed from the command line and the metrics."""
        launch = copy.deepcopy(self.run.launch) if self.run else Launch()
        if self.command:
            add_command(launch, self.command, certain=True)
        launch.container = self.container or launch.container
        if scrape := self.scrape:
            launch.version, launch.engine = launch.version or scrape.version, launch.engine or scrape.generation
            launch.model = launch.model or scrape.model
            for flag, value in flags_in_effect(scrape).items():
                launch.resolved.setdefault(flag, value)
        return launch

    def good_launch(self) -> Launch | None:
        """Return the next run's `last_good`. A fragment of a log doesn't replace a launch whose flags are known."""
        launch, served = self.launch(), self.served_at is not None or (self.run and self.run.serving)
        known_better = self.last_good and self.last_good.flags_complete and not launch.flags_complete
        return launch if served and not known_better else self.last_good

    def memory(self, uuid: str | None = None) -> StartupMemory:
        """What the log lacks is from the probe's worker on that GPU, or else from the tightest."""
        memory = copy.copy(self.run.memory) if self.run else StartupMemory()
        if self.scrape:
            memory.kv_tokens = memory.kv_tokens or self.pool().tokens
            memory.kv_pool_bytes = memory.kv_pool_bytes or pinned_pool_bytes(self.scrape)
        return self.probe.complete(memory, uuid)

    def pool(self) -> Pool:
        tokens, block_tokens = pool_tokens(self.scrape, self.run.memory.kv_tokens if self.run else None)
        return Pool(tokens, block_tokens, effective_int(self.launch(), "--max-num-seqs"))


def read_command(argv: list[str] | None, env: dict[str, str]) -> Launch | None:
    launch = parse_command(redact_argv(argv)) if argv else None
    kept = memory_env(env)
    if launch is None:
        return Launch(env=kept) if kept else None
    launch.env = {**kept, **launch.env}
    return launch
