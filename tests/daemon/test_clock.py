from oomwatch.daemon.clock import shift_timeline
from tests.support.history import START, busy


def test_every_record_of_the_timeline_follows_a_jump_of_the_wall_clock():
    batch = busy(START, START + 1, trace_every=1, probed=True)
    later = shift_timeline(batch, 3600)

    def times(batch):
        records = (*batch.samples, *batch.peaks, *batch.steps)
        return [*(record.time for record in records), batch.phases[0].start, batch.traces[0].points[0][0]]

    assert times(later) == [time + 3600 for time in times(batch)]
