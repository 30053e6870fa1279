"""The scrapes here are simulated: written after the metric definitions of each release."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from oomwatch.engine.metrics import parse_metrics
from oomwatch.records.observation import ApiCalls, EngineMetrics
from tests.support.metrics_endpoint import exposition

V0_6 = """\
vllm:cache_config_info{block_size="16",cache_dtype="auto",gpu_memory_utilization="0.9",num_gpu_blocks="900",num_gpu_blocks_override="None",prefix_caching_hash_algo="builtin"} 1.0
vllm:num_requests_running{model_name="m"} 4.0
vllm:num_requests_swapped{model_name="m"} 0.0
vllm:num_requests_waiting{model_name="m"} 2.0
vllm:gpu_cache_usage_perc{model_name="m"} 0.97
vllm:cpu_cache_usage_perc{model_name="m"} 0.1
vllm:gpu_prefix_cache_hit_rate{model_name="m"} -1.0
vllm:num_preemptions_total{model_name="m"} 3.0
vllm:prompt_tokens_total{model_name="m"} 1.2e+06
vllm:generation_tokens_total{model_name="m"} 700.0
vllm:request_success_total{finished_reason="length",model_name="m"} 5.0
"""
V1_0_8 = """\
# HELP vllm:gpu_prefix_cache_queries_total GPU prefix cache queries, in terms of number of queried blocks.
vllm:gpu_prefix_cache_queries_total{model_name="m"} 100.0
vllm:gpu_prefix_cache_queries_created{model_name="m"} 1.7e+09
vllm:gpu_prefix_cache_hits_total{model_name="m"} 10.0
vllm:cache_config_info{block_size="32"} 1.0
"""
CURRENT = """\
process_start_time_seconds 1.79818865305e+09
vllm:num_requests_running{engine="0",model_name="m"} 1.0
vllm:num_requests_running{engine="1",model_name="m"} 0.0
vllm:num_requests_waiting{engine="0",model_name="m"} 7.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 99.0
vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="awake"} 1.0
vllm:engine_sleep_state{engine="0",model_name="m",sleep_state="discard_all"} 0.0
vllm:engine_sleep_state{engine="1",model_name="m",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",model_name="m",sleep_state="discard_all"} 1.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.5
vllm:prefix_cache_queries_total{engine="0",model_name="m"} 900.0
vllm:external_prefix_cache_queries_total{engine="0",model_name="m"} 99.0
vllm:prompt_tokens_by_source_total{engine="0",model_name="m",source="local_compute"} 600.0
vllm:prompt_tokens_by_source_total{engine="0",model_name="m",source="local_cache_hit"} 200.0
vllm:request_success_total{engine="0",finished_reason="stop",model_name="m"} 4.0
vllm:request_success_total{engine="0",finished_reason="abort",model_name="m"} 2.0
vllm:time_to_first_token_seconds_bucket{engine="0",le="1.0",model_name="m"} 99.0
vllm:time_to_first_token_seconds_count{engine="0",model_name="m"} 6.0
vllm:time_to_first_token_seconds_sum{engine="0",model_name="m"} 2.5
"""


def scrape_of(text):
    return parse_metrics(text, 1.0).scrape


def test_v0():
    reading = parse_metrics(V0_6, 1.0)
    scrape = reading.scrape
    assert (scrape.generation, scrape.model, scrape.started, reading.flaw) == (
        "V0",
        "m",
        None,
        None,
    )
    queue = EngineMetrics(running=4, waiting=2, kv_usage=0.97, preemptions=3, finished_requests=5)
    assert scrape.engines == [replace(queue, prompt_tokens=1_200_000, generation_tokens=700)]
    assert scrape.cache_config == {
        "block_size": "16",
        "cache_dtype": "auto",
        "gpu_memory_utilization": "0.9",
        "num_gpu_blocks": "900",
    }


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (V1_0_8, 3200),
        (V1_0_8.replace('block_size="32"', 'block_size="None"'), 1600),
        (V1_0_8.replace("blocks", "tokens"), 100),
        (V1_0_8.replace("blocks", "tokens") + 'vllm:prefix_cache_queries_total{model_name="m"} 100.0\n', 100),
    ],
    ids=["blocks", "blocks of unknown size", "tokens under the old name", "both names"],
)
def test_prefix_counters_are_in_tokens(text, tokens):
    scrape = scrape_of(text)
    assert (scrape.generation, scrape.engines[0].prefix_queries, scrape.engines[0].prefix_hits) == (
        "V1",
        tokens,
        tokens / 10,
    )


def test_deferred_requests_and_the_api_servers_own_counts():
    text = exposition(waiting=5) + "".join(
        f'vllm:num_requests_waiting_by_reason{{engine="0",model_name="example/model",reason="{reason}"}} {count}.0\n'
        for reason, count in (("deferred", 2), ("capacity", 3))
    )
    calls = [
        ("/v1/completions", 2, 6),
        ("/v1/responses", 2, 2),
        ("/v1/embeddings", 2, 1),
        ("/v1/completions", 4, 9),
        ("/tokenize", 2, 9),
    ]
    for route, status, count in [*calls, ("/pause", 2, 3), ("/resume", 2, 2), ("/pause", 5, 9)]:
        text += f'http_requests_total{{handler="{route}",method="POST",status="{status}xx"}} {count}.0\n'
    text += 'http_request_duration_seconds_sum{handler="/v1/completions",method="POST"} 7.5\n'
    scrape = parse_metrics(text, 0).scrape
    assert (scrape.engines[0].waiting, scrape.engines[0].deferred, scrape.calls) == (5, 2, ApiCalls(9, 3, 2, 7.5))


def test_several_engines():
    scrape = scrape_of(CURRENT)
    busy = EngineMetrics("0", running=1, waiting=7, kv_usage=0.5, prefix_queries=900, computed_prompt_tokens=600)
    busy = replace(busy, finished_requests=6, first_tokens=6, first_token_seconds=2.5)
    assert scrape.engines == [busy, EngineMetrics("1", running=0, asleep=True)]
    assert (scrape.generation, scrape.started) == ("V1", 1798188653.05)


def test_two_models_in_one_application_are_not_merged():
    scrape = scrape_of(exposition(model="a", running=1) + exposition(model="b", running=2))
    assert [(engine.engine, engine.running) for engine in scrape.engines] == [("0 of 'a'", 1), ("0 of 'b'", 2)]


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "1e400", "1e19", "abc", "\x1b[2J"])
def test_an_impossible_value_is_none_and_is_named_printably(value):
    reading = parse_metrics(CURRENT.replace("} 7.0", f"}} {value}"), 1.0)
    assert reading.scrape.engines[0].waiting is None and reading.scrape.engines[0].running == 1
    assert "vllm:num_requests_waiting " in reading.flaw and reading.flaw.isprintable()


@pytest.mark.parametrize(
    "text", ["", "<html>vllm:num_requests_running 1</html>", "# vllm:num_requests_running 1\n", "up 1\n"]
)
def test_other_text_is_no_scrape(text):
    assert scrape_of(text) is None


@pytest.mark.parametrize("labels", ["{engine=0}", '{engine="0}', '{engine="0",,}'])
def test_a_line_with_broken_labels_is_named_and_the_rest_is_kept(labels):
    reading = parse_metrics(f"{CURRENT}vllm:num_preemptions_total{labels} 5\n", 1.0)
    assert reading.scrape == scrape_of(CURRENT) and "labels on vllm:num_preemptions_total" in reading.flaw


def test_line_endings_and_timestamps():
    assert scrape_of(CURRENT.replace("\n", " 1700000000000\r\n")) == scrape_of(CURRENT)


def test_a_series_without_an_engine_label_is_engine_0_and_not_its_twin():
    """Found by fuzzing."""
    scrape = scrape_of('vllm:num_requests_running{engine="0"} 1\nvllm:num_requests_waiting 2\n')
    assert scrape.engines == [EngineMetrics("0", running=1, waiting=2)]


def test_a_flood_of_engines_is_refused():
    reading = parse_metrics("".join(f'vllm:num_requests_running{{engine="{n}"}} 1\n' for n in range(50_000)), 1.0)
    assert reading.scrape is None and "more series" in reading.flaw


@given(st.text('an"\\\n\r{},= é\u2028', min_size=1), st.floats(0, 1))
def test_what_the_real_client_library_writes_is_read_back(model, usage):
    registry = CollectorRegistry()
    gauge = Gauge("vllm:kv_cache_usage_perc", "", ["model_name", "engine"], registry=registry)
    gauge.labels(model, "3").set(usage)
    scrape = scrape_of(generate_latest(registry))
    assert (scrape.model, scrape.engines) == (model, [EngineMetrics("3", kv_usage=usage)])


@given(st.integers(0, len(CURRENT)), st.integers(0, 40), st.binary(max_size=20))
def test_damage_never_raises_or_gives_a_figure_out_of_range(at, cut, damage):
    scrape = scrape_of(CURRENT.encode()[:at] + damage + CURRENT.encode()[at + cut :])
    assert all(0 <= (engine.kv_usage or 0) <= 1 and (engine.running or 0) >= 0 for engine in scrape.engines)
