import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomwatch.engine.logs.blocks import MAX_LINE_BYTES
from oomwatch.sources.kubernetes.position import Overlap, Position


def test_waits_for_the_container_and_then_follows_on_one_connection(cluster, new_sidecar):
    sidecar = new_sidecar()
    sidecar.run_for(1)
    assert (sidecar.state("kubernetes"), sidecar.state("log")) == ("up", "waiting")
    cluster.start()
    for line in ("one\n", "\n", "  two  \n"):
        cluster.write(line)
        sidecar.run_for(3)
    sidecar.until_read("two")
    assert sidecar.story == "one\n\n  two  \n"
    assert not any(chunk.backlog or chunk.seen for chunk in sidecar.chunks)
    assert [resource for resource, _ in cluster.requests].count("pods/log") == 1


def test_a_cut_in_mid_line_loses_and_repeats_nothing_even_among_equal_lines(cluster, sidecar):
    moment = cluster.clock()
    cluster.write("same\nsame\n", at=moment)
    sidecar.until_read("same\nsame\n")
    cluster.cut_connections(last_bytes=b"2027-01-15T08:00:09.000000000Z half a l")
    cluster.write("same\n", at=moment)
    cluster.write("stamped a little earlier\n", at=moment - 0.01)
    cluster.write("half a line\n")
    sidecar.until_read("half a line\n")
    assert sidecar.story == "first\nsame\nsame\nsame\nstamped a little earlier\nhalf a line\n"


@pytest.mark.parametrize("restart", ["at once", "after a back-off", "never"])
def test_a_dead_run_is_read_to_its_end_before_its_termination_and_the_next_run(cluster, sidecar, restart):
    cluster.cut_connections()
    cluster.write("last words\nno newline")
    cluster.end(1)
    if restart != "at once":
        cluster.backing_off = restart == "after a back-off"
        sidecar.until_terminated()
        sidecar.until(lambda: sidecar.state("log") == "waiting")
    expected = "first\nlast words\nno newline\n<exit 1>\n"
    if restart != "never":
        cluster.start()
        cluster.write("second run\n")
        expected += "second run\n"
    sidecar.until_read(expected)
    sidecar.run_for(7)
    assert sidecar.story == expected


def test_a_status_that_trails_the_kubelet_does_not_mix_two_runs(cluster, sidecar):
    cluster.freeze_status()
    cluster.cut_connections()
    cluster.write("last words\n")
    cluster.end(1)
    cluster.clock.now += 0.5
    cluster.start()
    cluster.write("second run\n")
    sidecar.run_for(3)
    cluster.frozen_status = None
    sidecar.until_read("second run")
    assert sidecar.story == "first\nlast words\n<exit 1>\nsecond run\n"


def test_goes_on_after_a_rotation_during_a_cut(cluster, sidecar):
    cluster.cut_connections()
    cluster.rotate_log()
    cluster.write("in the new file\n")
    sidecar.until_read("in the new file")
    assert sidecar.story == "first\nin the new file\n"


def test_a_late_start_reads_both_runs_as_backlog(cluster, new_sidecar):
    cluster.start(ago=60)
    cluster.write("old\n", at=cluster.clock() - 50)
    cluster.end(1)
    cluster.start()
    cluster.write("recent\n")
    cluster.clock.now += 1
    sidecar = new_sidecar()
    cluster.clock.now += 1
    cluster.write("live\n")
    sidecar.until_read("live")
    assert sidecar.story == "old\n<exit 1>\nrecent\nlive\n"
    assert [(chunk.backlog, chunk.seen) for chunk in sidecar.chunks] == [(True, False), (True, False), (False, False)]


def test_a_cursor_marks_what_was_seen_and_skips_the_run_before(cluster, sidecar, new_sidecar):
    cluster.end(1)
    cluster.start()
    cluster.write("ledger\n")
    sidecar.until_read("ledger")
    cursor = sidecar.chunks[-1].cursor
    cluster.write("missed\n")
    cluster.clock.now += 1
    successor = new_sidecar(cursor=cursor)
    successor.until_read("missed")
    assert successor.story == "ledger\nmissed\n"
    assert [chunk.seen for chunk in successor.chunks] == [True, False]
    assert successor.chunks[0].cursor == cursor


def test_a_run_that_died_while_oomwatch_was_away_is_finished_first(cluster, sidecar, new_sidecar):
    cluster.write("last words\n")
    cluster.end(137)
    cluster.start()
    cluster.write("second run\n")
    successor = new_sidecar(cursor=sidecar.chunks[-1].cursor)
    successor.until_read("second run")
    assert successor.story == "first\nlast words\n<exit 137>\nsecond run\n"
    assert [chunk.seen for chunk in successor.chunks] == [True, False, False]


@pytest.mark.parametrize("cursor", ["", "1024:abc", "[]", '{"run": 7}'])
def test_a_foreign_cursor_is_ignored(cluster, sidecar, new_sidecar, cursor):
    successor = new_sidecar(cursor=cursor)
    successor.until_read("first")
    assert not successor.chunks[0].seen


@pytest.mark.parametrize("trouble", ["removed", 500, 403])
def test_an_unreadable_log_holds_back_neither_the_termination_nor_the_next_run(cluster, sidecar, trouble):
    if trouble == "removed":
        cluster.lives[-1].removed = True
    else:
        cluster.faults["pods/log"] = trouble
    cluster.end(137, "OOMKilled")
    cluster.start()
    cluster.write("second run\n")
    sidecar.until_terminated()
    cluster.faults.clear()
    sidecar.until_read("second run")
    assert sidecar.story == "first\n<exit 137>\nsecond run\n"


def test_an_endless_line_keeps_both_ends_and_the_next_one_is_whole(cluster, sidecar):
    cluster.write("start " + "x" * (16 * MAX_LINE_BYTES) + " figures\nafter\n")
    sidecar.until(lambda: sidecar.chunks[-1].data.endswith(b"after\n"))
    _, long_line, last_line = sidecar.story.splitlines()
    assert MAX_LINE_BYTES - 40 < len(long_line) <= MAX_LINE_BYTES
    assert long_line.startswith("start ") and long_line.endswith(" figures")
    assert last_line == "after"


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 3)), unique_by=lambda group: group[0]), st.data())
def test_a_position_splits_any_log_where_it_was_taken(groups, data):
    stamps = [stamp for stamp, repeats in groups for _ in range(repeats)]
    read = data.draw(st.integers(0, len(stamps)))
    position = Position("run")
    for stamp in stamps[:read]:
        position.advance(stamp)
    overlap = Overlap(Position.decode(position.encode()))
    assert [overlap.covers(stamp) for stamp in stamps] == [True] * read + [False] * (len(stamps) - read)
    assert overlap.confirmed


NO_INSTANCES = "failed to create fsnotify watcher: too many open files"
NO_WATCHES = 'failed to watch directory "/var/log/pods/serving_vllm-0_1/vllm": no space left on device'


@pytest.mark.parametrize("complaint", [NO_INSTANCES, NO_WATCHES])
def test_a_log_that_the_kubelet_cannot_follow_is_fetched_sparingly_and_whole(cluster, new_sidecar, complaint):
    cluster.cannot_follow = complaint
    cluster.start()
    sidecar, began, lines = new_sidecar(), cluster.clock(), [f"line {number}\n" for number in range(20)]
    for line in lines:
        cluster.write(line)
        sidecar.run_for(3)
    sidecar.until_read(lines[-1])
    assert sidecar.story == "".join(lines)
    # One for the status and one for the log every 5 s, and the first of each kind.
    assert len(cluster.requests) <= 2 * (cluster.clock() - began) / 5 + 3
    problem = sidecar.problems["log"]
    assert problem.state == "up" and complaint in problem.reason and "fs.inotify" in problem.remedy

    cluster.cannot_follow = None
    sidecar.until(lambda: sidecar.problems["log"] is None)


@pytest.mark.parametrize("deleted", [False, True])
def test_the_kubelets_complaint_is_neither_a_line_nor_the_end_of_the_run(cluster, new_sidecar, deleted):
    cluster.cannot_follow = NO_INSTANCES
    cluster.start()
    cluster.write("first\nleft open")
    if deleted:
        cluster.delete()
    sidecar = new_sidecar()
    sidecar.until_read("first\n")
    sidecar.run_for(12)
    assert sidecar.story == "first\n"


def test_a_run_whose_log_cannot_be_followed_is_read_to_its_end(cluster, sidecar):
    cluster.cannot_follow = NO_INSTANCES
    cluster.cut_connections()
    sidecar.until(lambda: sidecar.problems["log"])
    cluster.write(f"vLLM may quote it: {NO_INSTANCES}\nlast words\n")
    cluster.end(1)
    cluster.clock.now += 0.5
    cluster.start()
    cluster.write("second run\n")
    sidecar.until_read("second run")
    assert sidecar.story == f"first\nvLLM may quote it: {NO_INSTANCES}\nlast words\n<exit 1>\nsecond run\n"
