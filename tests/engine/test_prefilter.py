"""Whatever a table of templates or phrases matches must get past the pre-filters, so these tests read the tables."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.engine.logs import errors, lifecycle_lines, startup, stats
from oomwatch.engine.logs.phrases import required_words, squeeze
from oomwatch.engine.logs.prefilter import notable_starts
from tests.support.logs import ACCESS, follow, logged, serving
from tests.support.logs import stats as stats_line

PRINTABLE = st.characters(min_codepoint=33, max_codepoint=126)
AS_PRINTED = [errors.DIED, startup._MILESTONE, startup._VERSION, startup._PLATFORM, stats._PREEMPTED]
AS_PRINTED += [pattern for pattern, _ in lifecycle_lines._STOPS]


def is_picked(text):
    return notable_starts(f"{ACCESS}{text}\n{ACCESS}".encode()) == [len(ACCESS)]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        (r"ab\.c\d+ef|x.yz", {"ab.c", "yz"}),
        (r"abcd?e", {"abc"}),
        (r"a(?:long|longer)b{0,3}c", {"long", "longer"}),
        (r"ab(?:longer)?(?!longest)(?<=longest)[|(long)]", {"ab"}),
        (r"(?P<name>ab(?:c|defg))|\(x\)", {"ab", "(x)"}),
        (r"abc|\d+", {"abc", ""}),
    ],
)
def test_required_words_are_the_longest_that_no_match_lacks(pattern, words):
    assert required_words([re.compile(pattern)]) == words


def test_every_template_and_sign_is_picked():
    marks = [template.mark for template in startup._TEMPLATES] + [words for words, _ in lifecycle_lines._WORDS]
    assert [mark for mark in marks if not is_picked(f"before {mark} after")] == []


@pytest.mark.parametrize("pattern", [pattern for _, pattern in errors._KINDS], ids=[kind for kind, _ in errors._KINDS])
@settings(max_examples=30, deadline=None)
@given(st.data())
def test_every_error_is_picked_whatever_its_case_and_spacing(pattern, data):
    text = data.draw(st.from_regex(pattern, alphabet=PRINTABLE))
    assert any(word in squeeze(text) for word in errors.ERROR_WORDS)
    assert is_picked(" ".join(text.upper()))


@pytest.mark.parametrize("pattern", AS_PRINTED, ids=lambda pattern: pattern.pattern[:20])
@settings(max_examples=30, deadline=None)
@given(st.data())
def test_every_death_milestone_and_warning_is_picked(pattern, data):
    text = data.draw(st.from_regex(pattern, alphabet=PRINTABLE | st.sampled_from(" █▀")))
    assert is_picked(text)


def test_ordinary_lines_and_requests_are_not_picked():
    request = logged("Received request 1: prompt: 'CUDA error: out of memory', params: SamplingParams(n=1)")
    crash = logged("CUDA error: out of memory")
    block = ACCESS + stats_line(1) + request + logged("Added request 1.")
    assert notable_starts((block + crash).encode()) == [len(block)]


def test_a_start_reads_the_same_with_its_lines_far_apart():
    lines = (
        serving() + logged("Defaulting max_num_seqs to 64 for usage\nExtended KV cache to 9 blocks (1.00 GiB)")
    ).split("\n")
    close, apart = (follow(("\n" + "an ordinary line\n" * gap).join(["", *lines])).run for gap in (0, 1100))
    assert (apart.launch, apart.memory) == (close.launch, close.memory)
    assert (apart.launch.resolved["--max-num-seqs"], apart.memory.kv_blocks) == ("64", 9)
