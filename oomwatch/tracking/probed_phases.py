"""The phases of a server with the probe, painted a whole second at a time."""

import math

from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.phases import MEMORY_SECONDS, PhaseTrack
from oomwatch.tracking.probed_seconds import ProbedWork
from oomwatch.tracking.server_run import ServerRun
from oomwatch.tracking.serving import BLIND_SECONDS, STATS_LINE_SECONDS

# A report covers up to a second, so it may come in this long after a second's end.
REPORT_LAG_SECONDS = 1.25


def paint_probed(track: PhaseTrack, server_run: ServerRun, until: float, now: float) -> None:
    """Paint on to `until`, and paint again the seconds of which more has been reported, as after a long step."""
    if server_run.served_at is None or track.end is None:
        return
    for second in server_run.probe.seconds.take_changed():
        track.paint(max(second, server_run.served_at), min(second + 1, track.end), _phase(server_run, second, now))
    track.extend(until - MEMORY_SECONDS, "unknown")
    for second in range(math.floor(track.end), math.ceil(until)):
        track.extend(min(second + 1, until), _phase(server_run, second, now))


def _phase(server_run: ServerRun, second: int, now: float) -> Phase:
    serving, probe, middle = server_run.serving, server_run.probe, second + 0.5
    if serving.stall and serving.stalled and not serving.stall.engines:
        return "unknown"
    interval = next((one for one in reversed(serving.intervals) if one.start < middle), None)
    fresh_for = BLIND_SECONDS if serving.scraped_at else 1.5 * STATS_LINE_SECONDS
    metrics = interval.work if interval and middle - interval.end < fresh_for else None
    if metrics and metrics.pool_bound:
        return "kv_growth"
    work, before = probe.work_in(second, now), probe.work_in(second - 1, now) or ProbedWork()
    if work and work.seconds:
        return "prefill" if work.prefill_seconds > work.decode_seconds else "decode"
    # A step is reported only when it ends, so until then the metrics know better. But they trail the last step.
    if metrics and serving.scraped_at and (serving.workload.running or not before.seconds):
        return metrics.activity
    return "idle" if work else "unknown"
