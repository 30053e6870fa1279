"""Keeps what a run's lines say of an engine that waits."""

from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.waits import read_pause, read_wait
from oomwatch.engine.steps import engine_named_in
from oomwatch.logs.run_builder import RunBuilder
from oomwatch.records.stall import WaitNotice

# A line that is due may come this much later.
LATE_SECONDS = 15


def read_wait_line(line: Line, run_builder: RunBuilder) -> bool:
    """Return whether it is such a line. During the start, a long wait is ordinary."""
    run, paused, every = run_builder.run, read_pause(line.text), read_wait(line.text)
    if paused is not None:
        run.paused = paused
    elif every is None or run.serving is False:
        return False
    else:
        earlier, seconds = run.wait_notice, float(every)
        apart = elapsed(earlier.clock, line.clock) if earlier else None
        if earlier and apart is not None and 0 <= apart <= every + LATE_SECONDS:
            seconds = earlier.seconds + apart
        engine = engine_named_in(line.writer) or 0
        run.wait_notice = WaitNotice(line.evidence(), engine, seconds, every, line.clock, line.read_at)
    run_builder.touch()
    return True
