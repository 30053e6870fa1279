import os

import pytest

from oomwatch.cli.log_input import read_runs
from oomwatch.logs.parser import KEPT_RUNS
from tests.support.starts import start_log

DAY = 86400


def read(folder, *logs, ages=(0, 0)):
    paths = [folder / f"{number}.log" for number in range(len(logs))]
    for path, log, age in zip(paths, logs, ages, strict=False):
        path.write_text(log)
        os.utime(path, (1000 * DAY - age,) * 2)
    return read_runs([str(path) for path in paths])


@pytest.mark.parametrize("version", ["0.19.0", "0.21.0"])
@pytest.mark.parametrize(
    "days", [("03-04", "03-20"), ("12-30", "01-02"), ("11-04", "02-01"), ("01-10", "09-20"), ("09-20", "06-01")]
)
def test_an_old_log_and_a_new_one_are_two_starts_in_that_order_whatever_the_months(tmp_path, days, version):
    runs, notes = read(tmp_path, start_log(day=days[0], stops=False), start_log(version, day=days[1], pool=5))
    assert [(run.started.stamp[:5], run.memory.kv_tokens) for run in runs] == [(days[0], 60_000), (days[1], 50_000)]
    assert not notes and runs[0].end is None


@pytest.mark.parametrize(("days", "ages"), [(("01-02", "12-30"), (0, 0)), (("06-01", "02-01"), (0, 100 * DAY))])
def test_rotated_logs_are_read_oldest_first_and_that_is_said(tmp_path, days, ages):
    runs, (note,) = read(tmp_path, start_log("0.21.0", day=days[0]), start_log(day=days[1]), ages=ages)
    assert [run.launch.version for run in runs] == ["0.19.0", "0.21.0"] and "1.log, " in note


def test_logs_of_two_versions_that_ran_side_by_side_are_two_starts(tmp_path):
    runs, _ = read(tmp_path, start_log(stops=False), start_log("0.21.0", pool=7))
    assert [(run.launch.version, run.memory.kv_tokens) for run in runs] == [("0.19.0", 60_000), ("0.21.0", 70_000)]


def test_a_crash_loop_does_not_push_out_the_last_start_that_served(tmp_path):
    loop = "".join(start_log(minute=minute, serves=False) for minute in range(20, KEPT_RUNS + 30))
    runs, _ = read(tmp_path, start_log() + loop)
    assert [run.serving for run in runs] == [True] + [False] * KEPT_RUNS
