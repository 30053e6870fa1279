"""Phases from simulated metrics. Each engine's behaviour is as its source has it."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from oomwatch.records.observation import Scrape, ScrapeFailed
from oomwatch.tracking.phases import PhaseTrack
from tests.support import vllm_log
from tests.support.analysis import POOL, UNTOUCHED, Scripted


def phases(server, first, last):
    return [server.phase_at(second + 0.5) for second in range(first, last)]


def test_a_chunked_prefill_shows_although_no_token_counter_moves():
    server = Scripted().serve().second(running=1, prefix_queries=8000, tokens_held=2000)
    server.second(tokens_held=4000).second(tokens_held=6000)
    server.second(tokens_held=8000, prompt_tokens=8000, generation_tokens=1).second(2, generation_tokens=30)
    assert phases(server, 6, 12) == ["prefill"] * 4 + ["decode"] * 2
    assert phases(server, 1, 3) == ["load"] * 2
    shares = {sample.time: sample.prefill_share for sample in server.second().samples}
    assert (shares[4], shares[7], shares[11]) == (None, 1, 0)


def test_a_step_longer_than_the_scrape_interval_keeps_its_phase_and_dates_the_first_step():
    server = Scripted().serve().second(6).second(running=1, prefix_queries=8000, tokens_held=2000)
    server.second(3).second(tokens_held=4000).second(3)
    assert phases(server, 8, 20) == ["idle"] + ["prefill"] * 11
    assert [sample.phase for sample in server.samples if 9 <= sample.time < 13] == ["prefill"] * 4


def test_an_aborted_prompt_is_no_endless_prefill():
    server = Scripted().serve().second(running=1, prefix_queries=50, prompt_tokens=50, tokens_held=50)
    server.second(running=2, prefix_queries=50000, generation_tokens=2, tokens_held=4000)
    server.second(running=1, generation_tokens=30, tokens_held=90).second(2, generation_tokens=30)
    assert phases(server, 7, 11) == ["prefill", "decode", "decode", "decode"]


def test_a_decoder_that_leaves_does_not_end_another_requests_prefill():
    server = Scripted().serve().second(running=2, prefix_queries=9000, prompt_tokens=9000, tokens_held=9000)
    server.second(running=3, prefix_queries=50000, generation_tokens=4, tokens_held=13000)
    server.second(running=2, generation_tokens=2, tokens_held=12000).second(generation_tokens=2, tokens_held=16000)
    assert server.phase_at(9.5) == "prefill"


def test_refused_admissions_that_older_engines_count_as_queries_are_no_prefill():
    server = Scripted().serve().second(running=4, prefix_queries=60000, prompt_tokens=60000, tokens_held=60000)
    server.second(3, waiting=1, prefix_queries=900_000, generation_tokens=120)
    assert phases(server, 7, 10) == ["decode"] * 3


def test_a_cached_prompt_is_no_prefill():
    server = Scripted().serve()
    server.second(
        running=1, prefix_queries=8000, prefix_hits=7984, prompt_tokens=8000, generation_tokens=30, tokens_held=8030
    )
    assert server.phase_at(6.5) == "decode"


def test_without_prefix_caching_the_pool_tells():
    server = Scripted().serve().second(running=1, tokens_held=2000).second(tokens_held=4000)
    server.second(prompt_tokens=4100, generation_tokens=20, tokens_held=4120).second(generation_tokens=30)
    server.second(running=2, generation_tokens=2, tokens_held=8200)
    assert phases(server, 6, 11) == ["prefill", "prefill", "prefill", "decode", "prefill"]


def test_without_prefix_caching_a_request_without_its_first_token_tells_beside_many_others():
    server = Scripted().serve(first_tokens=0, first_token_seconds=0)
    server.second(running=30, prompt_tokens=900, first_tokens=30, generation_tokens=30, tokens_held=930)
    server.second(generation_tokens=300).second(running=31, generation_tokens=30, tokens_held=1200)
    server.second(generation_tokens=30, tokens_held=1460)
    # It is aborted.
    server.second(running=30, generation_tokens=300, tokens_held=1300)
    assert phases(server, 7, 11) == ["decode", "prefill", "prefill", "decode"]


def test_decoding_that_stands_still_was_waiting_for_a_prefills_first_step():
    server = Scripted().serve().second(running=1, prefix_queries=50, prompt_tokens=50, tokens_held=50)
    server.second(generation_tokens=30).second(2)
    server.second(running=2, prefix_queries=9000, generation_tokens=1, tokens_held=4000)
    assert phases(server, 7, 11) == ["decode", "prefill", "prefill", "prefill"]


def test_prompts_aborted_on_a_busy_server_add_up_to_no_prefill_later():
    server, busy = Scripted().serve(), {"running": 40, "finished_requests": 20, "generation_tokens": 2000}
    server.second(30, prefix_queries=21000, prompt_tokens=20000, **busy).second(3, **busy)
    assert phases(server, 35, 39) == ["prefill", "decode", "decode", "decode"]


def test_a_first_token_that_came_at_once_moves_no_span():
    server = Scripted().serve(first_tokens=0, first_token_seconds=0)
    cached = {"prefix_queries": 8000, "prefix_hits": 7984, "prompt_tokens": 8000, "generation_tokens": 30}
    server.second(running=1, first_tokens=1, first_token_seconds=0.1, **cached)
    assert [(span.start, span.phase) for span in server.spans[-1:]] == [(6, "decode")]


def test_v0_counts_prompt_tokens_by_the_chunk():
    server = Scripted().serve(prefix_queries=None, prefix_hits=None)
    server.second(2, running=1, prompt_tokens=2048, tokens_held=8000).second(2, generation_tokens=30)
    assert phases(server, 6, 10) == ["prefill", "prefill", "decode", "decode"]


def test_frozen_gauges_reveal_a_prefill_at_its_first_token():
    server = Scripted().serve(first_tokens=0, first_token_seconds=0).second(10)
    first_token = {"first_tokens": 1, "first_token_seconds": 7.0, "generation_tokens": 1}
    server.second(running=1, prefix_queries=30000, prompt_tokens=30000, tokens_held=30000, **first_token)
    assert phases(server, 9, 17) == ["idle"] + ["prefill"] * 7


def test_kv_growth_begins_at_ninety_percent_and_holds_above_seventy_while_requests_wait():
    server = Scripted().serve().second(running=8, prefix_queries=80000, prompt_tokens=80000, kv_usage=0.8)
    readings = [(0.89, 3), (1 - 8 / 80 - 1e-16, 0), (0.75, 3), (0.75, 0), (0.95, 0), (0.7, 3)]
    for usage, waiting in readings:
        server.second(kv_usage=usage, waiting=waiting, generation_tokens=9000, finished_requests=1)
    assert phases(server, 7, 13) == ["decode", "kv_growth", "kv_growth", "decode", "kv_growth", "decode"]


def test_a_lone_prompt_that_fills_the_pool_is_still_prefill():
    server = Scripted().serve().second(running=1, prefix_queries=99000, kv_usage=0.95)
    assert server.phase_at(6.5) == "prefill"


def test_the_busiest_of_several_engines_sets_the_phase():
    server = Scripted().serve()
    other = replace(UNTOUCHED, engine="1")
    busy = replace(other, running=2, prefix_queries=9000, kv_usage=0.02)
    server.observe(Scrape(7, [UNTOUCHED, other], cache_config=POOL, started=0))
    server.observe(Scrape(8, [UNTOUCHED, busy], cache_config=POOL, started=0))
    assert server.phase_at(7.5) == "prefill"
    assert (server.snapshot().workload.running, server.snapshot().workload.kv_usage) == (2, 0.02)


def test_without_scrapes_the_phase_is_unknown_and_no_figure_is_stale():
    server = Scripted().serve().second(running=1, prompt_tokens=10, prefix_queries=10, generation_tokens=30)
    server.observe(*(ScrapeFailed(time, refused=False) for time in range(8, 20)))
    assert (server.snapshot().phase, server.snapshot().workload.running) == ("unknown", None)
    server.time = 20
    server.second(2, generation_tokens=30)
    assert phases(server, 8, 22) == ["unknown"] * 13 + ["decode"]
    assert server.incidents == []


def test_per_step_lines_win_over_the_metrics():
    server = Scripted().log(vllm_log.start_up() + vllm_log.ready()).serve()
    server.second(running=1, prompt_tokens=10, prefix_queries=10, generation_tokens=30)
    # A resumed request's recomputation moves no counter.
    server.time += 0.9
    server.log(vllm_log.step(2000, 1, 900)).second(generation_tokens=1)
    assert server.phase_at(7.5) == "prefill"


def test_stats_lines_stand_in_for_a_metrics_endpoint():
    server = Scripted().log(vllm_log.start_up()).second(2).log(vllm_log.ready())
    for line in (vllm_log.stats(4, 0, 50.0), *[vllm_log.stats(4, 6, 99.0)] * 3):
        server.second(10).log(line)
    assert [server.phase_at(time) for time in (1, 8, 18)] == ["load", "decode", "kv_growth"]
    assert server.second().verdicts == [("kv_exhaustion", "kv_growth")]


def test_load_has_stages():
    server = Scripted().second(2).log(vllm_log.start_up()).second(2)
    assert [span.stage for span in server.spans if span.phase == "load"] == ["init", "weights"]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10), st.sampled_from(["idle", "prefill", "decode"]))))
def test_the_stored_spans_always_show_the_latest_paint(strokes):
    track, stored, expected = PhaseTrack(), {}, {}
    track.extend(0, "unknown")
    for start, length, phase in strokes:
        start = min(start, track.end)
        track.paint(start, start + length, phase)
        expected.update(dict.fromkeys(range(start, start + length), phase))
        stored.update({span.start: span for span in track.take_changed()})
    painted = [(second, span.phase) for span in stored.values() for second in range(span.start, span.end)]
    assert sorted(painted) == sorted(expected.items())
