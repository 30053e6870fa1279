import re

import pytest

from oomwatch.engine.logs.dump import Dump
from oomwatch.engine.logs.line import MAX_QUOTED_CHARACTERS, quote
from tests.support import logs

LINES = logs.DUMP.replace("prompt_logprobs=None", "prompt_logprobs=20").replace("reqs=7", "reqs=117").splitlines()


def test_the_figures_are_quoted_whole():
    assert Dump().read(LINES[0]) == "prompt_logprobs=20 ... total_num_scheduled_tokens=2048"


@pytest.mark.parametrize("line", LINES)
def test_wherever_the_line_is_cut_no_figure_is_misquoted_or_misread(line):
    whole = set(re.findall(r"\w+=[\d.]+", line))
    for end in range(len(line)):
        dump = Dump()
        assert set(re.findall(r"\w+=[\d.]+", dump.read(line[:end]) or "")) <= whole
        if step := dump.step():
            assert step.prefill_tokens in (0, 2046)
            assert step.longest_prompt_tokens == 6000


@pytest.mark.parametrize("usage", ["0.25", "1.0", "5.1e-05", "1e-05"])
def test_the_pools_use_is_read_as_python_prints_it(usage):
    dump = Dump()
    dump.read(LINES[1].replace("0.25", usage))
    assert dump.workload.kv_usage == float(usage)


def test_a_long_quotation_does_not_end_within_a_number():
    assert quote("x" * (MAX_QUOTED_CHARACTERS - 9) + " size=1,024.50 MiB").endswith("x size= ...")
