import dataclasses

import pytest

from oomwatch.records.machine import HostProcess, HostState, StaleFile
from oomwatch.records.units import GIB, MIB
from oomwatch.report.host_view import HEADING, process_table
from oomwatch.report.render import render_report
from oomwatch.report.status import status_text
from tests.report.test_text_stays_text import is_inert, markdown_shape
from tests.support import reports

WORKERS = [HostProcess(20 + rank, f"VLLM::Worker_TP{rank}", GIB, 300 * MIB, 4 * GIB) for rank in range(8)]
HOST = HostState(
    processes=[HostProcess(7, "vllm serve", 9 * GIB, 405 * MIB, 0), *WORKERS],
    stale_files=[StaleFile("/dev/shm/vllm_offload_1.mmap", 2 * GIB)],
    stale_bytes=2 * GIB,
)


def test_the_smaller_processes_share_a_row_without_what_they_share():
    table = process_table(HOST)
    assert table[1] == ("vllm serve", "9 GiB", "405 MiB", "0 B", "7")
    assert table[6:] == [("4 others, together", "4 GiB", "", "", "")]


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_a_report_has_the_table_only_where_the_host_may_matter(format):
    text = render_report(reports.report(host=HOST, cause="host_memory"), format)
    assert all(
        part in text for part in (HEADING, "VLLM::Worker_TP3", "405 MiB", "2 GiB in /dev/shm/vllm_offload_1.mmap")
    )
    assert HEADING not in render_report(reports.report(host=HOST), format)


def test_the_status_has_it():
    assert "405 MiB" in status_text(reports.snapshot(host=HOST), "http://localhost:9877")
    assert HEADING not in status_text(reports.snapshot(), "http://localhost:9877")


def test_a_process_name_stays_text():
    def rendered(name, format):
        host = dataclasses.replace(HOST, processes=[HostProcess(1, name, GIB, 0, 0)])
        return render_report(reports.report(host=host, cause="host_memory"), format)

    name = "a|`<img src=x>|[b](http://evil.example)\x1b[2J\n# c"
    assert markdown_shape(rendered(name, "markdown")) == markdown_shape(rendered("plain", "markdown"))
    assert is_inert(rendered(name, "text")) and "<img" not in rendered(name, "html")
