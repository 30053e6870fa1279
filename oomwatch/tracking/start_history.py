"""The daemon's record of each start: begun once, kept up to date, and taken over from an earlier daemon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from oomwatch.memory.ledger import build_ledger
from oomwatch.records.incident import Forecast, Incident
from oomwatch.records.launch import StartupMemory
from oomwatch.records.run import Run
from oomwatch.records.start import MOST_STARTS, Identity, Start, WorstPeak, least_telling
from oomwatch.records.timeline import Peak
from oomwatch.tracking.gpus import LEAST_RISE_BYTES, GpuInRun, Gpus
from oomwatch.tracking.lifecycle import TERMINATION_LAG_SECONDS
from oomwatch.tracking.server_run import Ending, ServerRun
from oomwatch.tracking.start_comparison import compare, shrinking_warnings
from oomwatch.tracking.start_records import ended_by, shrinking_before, start_of
from oomwatch.tracking.state_at_failure import ShapeOf

T = TypeVar("T", Identity, StartupMemory)

# The sources, and the log's backlog, get this long to show which server this is.
SETTLE_SECONDS = 2
# The probe's figures and the model's config may change a ledger with no other sign.
REFRESH_SECONDS = 30
# A process's age is read to about a second, and the clock may have been adjusted since.
_SAME_AGE_SECONDS = 5
_MOST_OPEN = 20


@dataclass(slots=True, eq=False)
class _Followed:
    server_run: ServerRun
    start: Start | None = None
    incident: Incident | None = None
    # What was free, and what other processes held, when it became ready.
    ready: tuple[int, int | None] | None = None
    # Its tightest GPU when that was last about as full as at its worst peak.
    fullest: GpuInRun | None = None
    signs: object = None


class StartHistory:
    def __init__(self, now: float, stored: Sequence[Start], gpus: Gpus, shape_of: ShapeOf) -> None:
        self._gpus, self._shape_of, self._began = gpus, shape_of, now
        # By id, oldest first.
        self._starts = {start.id: start for start in sorted(stored, key=lambda start: start.number)}
        self._of_earlier_daemons = set(self._starts)
        self._resumed = bool(stored)
        # The last daemon had no log, so nothing tells which of the backlog's starts it has recorded.
        self._lacked_log = any(start.compiled is None for start in list(self._starts.values())[-1:])
        self._changed: dict[str, Start] = {}
        # The present run, and those that have just ended, since word of how they ended may still come.
        self._followed: list[_Followed] = []
        self._settled_at = now + SETTLE_SECONDS
        self._backlog_run: Run | None = None
        self._awaited: ServerRun | None = None

    def note_backlog(self, server_run: ServerRun, now: float) -> None:
        self._settled_at, self._backlog_run = now + SETTLE_SECONDS, server_run.run

    def note_phase(self, server_run: ServerRun, now: float) -> None:
        """Read the GPU at the moment when a load that was watched is over, unless a request came first."""
        if server_run.served_at is None and server_run.loading_at is not None:
            self._awaited = server_run
        elif server_run is self._awaited:
            self._awaited, gpu, scrape = None, self._tightest(now), server_run.scrape
            worked = scrape and any(engine.running or engine.prompt_tokens for engine in scrape.engines)
            used = next((each.used for each in self._gpus.all() if gpu and each.state is gpu.state), None)
            if gpu and used and gpu.state.total_bytes and not worked and not server_run.ending:
                self._follow(server_run).ready = gpu.state.total_bytes - used, gpu.state.other_bytes

    def close(self, server_run: ServerRun, gpus: list[GpuInRun], now: float, reported_before: bool) -> None:
        """`gpus` are as they were at its end. `reported_before`: an earlier daemon has read these lines."""
        followed = self._follow(server_run)
        self._update(followed, next(iter(gpus), None), now, may_be_new=not (reported_before and self._resumed))
        if followed.start is None and server_run.historical:
            self._followed.remove(followed)

    def annotated(self, incident: Incident, server_run: ServerRun, now: float) -> Incident:
        """Return the incident with what had shrunk before it. A fatal one becomes its start's end."""
        followed = next((each for each in self._followed if each.server_run is server_run), None)
        if followed and server_run.ending:
            followed.incident = incident if incident.fatal else None
            self._update(followed, None, now)
        start = followed.start if followed else None
        return replace(incident, comparison=shrinking_before(incident, start)) if start else incident

    def advance(self, server_run: ServerRun, now: float, peaks: list[Peak], final: bool) -> list[Start]:
        """Return the starts that are new or have changed. `peaks` are the new ones of the present run."""
        if server_run.ending is None and (final or now >= self._settled_at):
            self._update(self._follow(server_run), self._tightest(now), now, peaks)
        for followed in list(self._followed):
            if ending := followed.server_run.ending:
                self._update(followed, None, now, peaks if followed.server_run is server_run else [])
                if now - ending.time > 2 * TERMINATION_LAG_SECONDS and followed.server_run is not server_run:
                    self._followed.remove(followed)
        if now >= self._settled_at:
            for start in [self._starts[id_] for id_ in self._of_earlier_daemons]:
                if start.outcome in ("loading", "serving"):
                    self._keep(replace(start, outcome="unknown"))
        changed, self._changed = sorted(self._changed.values(), key=lambda start: start.number), {}
        return changed

    def warnings(self, server_run: ServerRun) -> list[Forecast]:
        start = next((each.start for each in self._followed if each.server_run is server_run), None)
        return shrinking_warnings(start) if start else []

    def _tightest(self, now: float) -> GpuInRun | None:
        return next(iter(self._gpus.tightest_first(now, latest=True)), None)

    def _follow(self, server_run: ServerRun) -> _Followed:
        for followed in self._followed:
            ending = followed.server_run.ending
            if followed.server_run is server_run:
                return followed
            if ending and ending.outlived and followed.server_run.serving is server_run.serving:
                # It only seemed to have ended.
                followed.server_run, followed.incident = server_run, None
                return followed
        ended = [each for each in self._followed if each.server_run.ending]
        if len(ended) >= _MOST_OPEN:
            self._followed.remove(ended[0])
        self._followed.append(_Followed(server_run))
        return self._followed[-1]

    def _update(
        self, followed: _Followed, gpu: GpuInRun | None, now: float, peaks: Sequence[Peak] = (), may_be_new: bool = True
    ) -> None:
        server_run, fullest = followed.server_run, followed.fullest
        if gpu and fullest and fullest.peak_used_bytes == gpu.peak_used_bytes:
            # Who holds what now, as while vLLM sleeps, may not be how it was at the peak.
            near = (gpu.peak_used_bytes or 0) - (gpu.state.used_bytes or 0) < LEAST_RISE_BYTES
            gpu = gpu if near else replace(gpu, state=fullest.state)
        followed.fullest = gpu or fullest
        last_id = next(reversed(self._starts), None)
        signs = (_signs(server_run), gpu and gpu.peak_used_bytes, followed.incident, last_id, now // REFRESH_SECONDS)
        if signs == followed.signs and not peaks:
            return
        followed.signs, server_run = signs, self._own_part(server_run)
        if not (followed.start or _is_a_start(server_run) or (followed.incident and not server_run.historical)):
            return
        newest = max((start.number for start in self._starts.values()), default=0)
        start = start_of(server_run, newest + 1, gpu.state.uuid if gpu else None)
        known = followed.start or self._take_over(start, server_run)
        if known is None and (not may_be_new or (server_run.historical and self._lacked_log)):
            return
        if known:
            start = _continued(known, start, server_run.historical)
            if followed.server_run.ending is None and known.number < newest:
                # The backlog's earlier starts came in after it.
                start.number = newest + 1
        if followed.ready:
            start.ready_free_bytes, start.ready_other_bytes = followed.ready
        self._add_ledger(start, server_run, None if server_run.historical else gpu, now)
        _name_peak(start, peaks)
        if followed.incident:
            start = ended_by(start, followed.incident)
        earlier = [each for each in self._starts.values() if each.number < start.number and each.id != start.id]
        if start.comparison is None or start.comparison.start_id in self._starts:
            start.comparison = compare(start, earlier)
        followed.start = start
        self._keep(start)

    def _own_part(self, server_run: ServerRun) -> ServerRun:
        """Return the run without what the lifecycle gave it of another server."""
        run, ending = server_run.run, server_run.ending
        if run and run is self._backlog_run and server_run.scrape is None:
            # The log's last start is only history until something shows it alive. A process that came later isn't its.
            came_later = server_run.pid is not None and server_run.began > self._began
            worked = server_run.served_at is not None and not (ending and ending.time <= server_run.served_at)
            if came_later or not (server_run.running or worked):
                is_over = came_later or ending is not None or server_run.refused_since is not None
                return ServerRun(0, server_run.serving, historical=True, run=run, ending=Ending(0) if is_over else None)
        elif run and run.shown_over and not run.fatal_failure and ending is None:
            # A second server wrote to this log, and failed.
            return replace(server_run, run=None)
        return server_run

    def _take_over(self, start: Start, server_run: ServerRun) -> Start | None:
        """Return the record that this start already has, if any."""
        seen_loading = server_run.loading_at is not None and server_run.began > self._began
        for known in reversed(self._starts.values()):
            same = _same_start(known, start)
            if known.id not in self._of_earlier_daemons:
                same = same and start.identity.process_start_time is not None and known.outcome != "failed"
            elif same is None:
                is_last = known.id == next(reversed(self._starts)) and known.end is None
                same = is_last and not (seen_loading or server_run.historical) and _look_alike(known, start)
            if same:
                self._of_earlier_daemons.discard(known.id)
                self._followed = [each for each in self._followed if not (each.start and each.start.id == known.id)]
                return known
        return None

    def _add_ledger(self, start: Start, server_run: ServerRun, gpu: GpuInRun | None, now: float) -> None:
        """A ledger of a worse peak stays, whoever saw it."""
        peak, shape = start.worst_peak, self._shape_of(start.launch.model)
        if gpu is None:
            if peak is None and start.incident_id is None:
                allocated = start.served or start.outcome != "failed"
                start.ledger = build_ledger(start.launch, start.memory, shape=shape, pool_allocated=allocated)
            return
        used, start.gpu_name = gpu.peak_used_bytes, gpu.state.name
        if used and (peak is None or used - peak.used_bytes >= LEAST_RISE_BYTES):
            start.worst_peak = WorstPeak(used, now if server_run.loading_at or peak else None)
        elif used and peak and used > peak.used_bytes:
            start.worst_peak = replace(peak, used_bytes=used)
        if peak is None or (used or 0) >= peak.used_bytes:
            findings = server_run.probe.findings(gpu.state.uuid, now)
            start.ledger = build_ledger(
                start.launch, start.memory, gpu.state, used, None, shape, True, findings, gpu.step_rise_bytes
            )

    def _keep(self, start: Start) -> None:
        known = self._starts.get(start.id)
        if start == known:
            return
        if known and known.number != start.number:
            del self._starts[start.id]
        self._starts[start.id] = self._changed[start.id] = start
        if len(self._starts) > MOST_STARTS:
            index = least_telling([(each.setup, each.served) for each in self._starts.values()])
            dropped = self._starts.pop(list(self._starts)[index or 0])
            self._of_earlier_daemons.discard(dropped.id)
            self._changed.pop(dropped.id, None)
            self._followed = [each for each in self._followed if each.start is not dropped]


def _signs(server_run: ServerRun) -> object:
    """Return something that changes whenever the start's record may."""
    run, ending = server_run.run, server_run.ending
    logged = run and (run.stage, run.serving, run.stopping, len(run.events), len(run.evidence), len(run.launch.flags))
    ended = ending and (len(ending.exits), ending.termination, ending.gone, ending.unhealthy)
    watched = (server_run.pid, server_run.served_at, server_run.scrape is None, server_run.stop_requested_at)
    return id(run), logged, ended, watched, server_run.running, server_run.refused_since


def _is_a_start(server_run: ServerRun) -> bool:
    """Neither a fragment of an old log nor a command in which nothing of vLLM has shown."""
    run = server_run.run
    if server_run.historical:
        return bool(run and run.started)
    return server_run.served_at is not None or server_run.began_to_load or bool(run and run.started)


def _same_start(known: Start, start: Start) -> bool | None:
    """Return None where they have no kind of mark in common."""
    one, other = known.identity, start.identity
    logged = bool({*one.stamps} & {*other.stamps}) if one.stamps and other.stamps else None
    if one.process_start_time and other.process_start_time:
        return one.process_start_time == other.process_start_time and logged is not False
    if one.pid and other.pid:
        same_age = abs((known.time or math.inf) - (start.time or 0)) < _SAME_AGE_SECONDS
        return one.pid == other.pid and (same_age if logged is None else logged)
    return logged


def _look_alike(known: Start, start: Start) -> bool:
    """The log and the metrics may give one model other names, and one pool other sizes."""
    pairs: list[tuple[object, object]] = [(known.version, start.version)]
    if (known.compiled is None) == (start.compiled is None):
        pairs += [(known.launch.model, start.launch.model), (known.memory.kv_tokens, start.memory.kv_tokens)]
    return all(len({*both} - {None}) < 2 for both in pairs)


def _continued(known: Start, new: Start, historical: bool) -> Start:
    """Return the record with what is seen now. An earlier daemon may have seen more, such as a log that is gone."""
    had, has = (
        (each.compiled is not None, each.launch.flags_complete, bool(each.launch.argv)) for each in (known, new)
    )
    launch = known.launch if had > has else new.launch
    start = replace(
        known,
        time=known.time or new.time,
        stamp=known.stamp or new.stamp,
        version=launch.version,
        flags=launch.flags,
        served=known.served or new.served,
        launch=launch,
        memory=_completed(new.memory, known.memory),
        compiled=known.compiled if new.compiled is None else new.compiled,
        identity=_completed(new.identity, known.identity),
    )
    if not historical:
        start.outcome, start.end, start.incident_id, start.cause = new.outcome, new.end, None, None
    elif known.outcome not in ("failed", "stopped"):
        start.outcome = new.outcome
    return start


def _completed(new: T, known: T) -> T:
    missing = [field.name for field in fields(new) if not getattr(new, field.name) and getattr(known, field.name)]
    return replace(new, **{name: getattr(known, name) for name in missing})


def _name_peak(start: Start, peaks: Sequence[Peak]) -> None:
    """A rise gets its phase a little after it was read."""
    for peak in peaks:
        worst = start.worst_peak
        is_rise = peak.memory == "gpu" and peak.uuid == start.ledger.uuid and peak.rise_bytes
        if worst and is_rise and 0 <= worst.used_bytes - (peak.used_bytes or 0) < LEAST_RISE_BYTES:
            start.worst_peak = replace(worst, time=peak.time, phase=peak.phase)
