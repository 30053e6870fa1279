import shlex
from dataclasses import replace

import pytest

from oomwatch.engine.cards import CARDS, gpu_from_text
from oomwatch.engine.command import parse_command
from oomwatch.engine.model_config import read_shape
from oomwatch.memory.calibration import model_of
from oomwatch.memory.facts import Facts
from oomwatch.memory.shortage import Shortage
from oomwatch.records.launch import StartupMemory
from oomwatch.records.rehearsal import LoadResult
from oomwatch.records.units import GIB, MIB
from oomwatch.rehearsal.machine import card_for
from oomwatch.rehearsal.margins import close_call, fixes_for_close_call, known_error, restart_may_fail
from tests.support.model_configs import QWEN25_7B

EAGER = "--enforce-eager --max-model-len 32768"
PINNED = f"{EAGER} --kv-cache-memory-bytes 7G"
# The KV cache of one request of 32,768 tokens.
REQUEST_GIB = 1.75


def started(flags, headroom, version="0.19.0", card="RTX-4090", pool_gib=6, served=True):
    """Return the model of a start and its loads, which left that much."""
    launch = replace(parse_command(shlex.split(f"vllm serve m {flags}")), version=version)
    memory = StartupMemory(weights_bytes=int(14.25 * GIB), kv_pool_bytes=int(pool_gib * GIB), pool_committed=served)
    gpu, shortage = replace(gpu_from_text(card), used_bytes=0), None if served else Shortage("context")
    facts = Facts(launch, memory, served, read_shape(QWEN25_7B), gpu=gpu, headroom_bytes=headroom, shortage=shortage)
    loads = [
        LoadResult("mild", "", True, headroom_bytes=9 * GIB),
        LoadResult("harsh", "", True, headroom_bytes=headroom),
    ]
    return model_of(facts), loads if served else []


def call_of(flags, headroom, card="RTX-4090", served=True, **options):
    model, loads = started(flags, headroom, card=card, served=served, **options)
    return close_call(model, known_error(model, card_for(gpu_from_text(card)), served), loads, served)


@pytest.mark.parametrize(
    ("flags", "headroom_mib", "options", "close"),
    [
        (EAGER, 400, {}, False),
        (EAGER, 100, {}, True),
        (EAGER, 100, {"card": "H100"}, False),
        (EAGER, 200, {}, False),
        (PINNED, 200, {}, True),
        (PINNED, 400, {}, False),
        # No card that is sold as 24 GiB has more than 23.6.
        (PINNED, 400, {"card": "24GiB"}, True),
        (PINNED, 800, {"card": "24GiB"}, False),
        # vLLM sizes this pool from what is really free, and keeps its own margin.
        (EAGER, 10, {"version": "0.35.0"}, False),
    ],
)
def test_headroom_is_close_only_within_the_error_that_reaches_it(flags, headroom_mib, options, close):
    call = call_of(flags, headroom_mib * MIB, **options)
    assert (call is not None) == close
    assert not call or f"harsh with only {headroom_mib} MiB left" in call.text


@pytest.mark.parametrize(("spare_gib", "close"), [(1, False), (0.05, True), (-0.05, True), (-1, False)])
def test_a_pool_that_barely_holds_or_misses_one_request_is_close(spare_gib, close):
    served = spare_gib > 0
    flags = f"{EAGER} --gpu-memory-utilization 0.71"
    call = call_of(flags, 5 * GIB if served else None, pool_gib=REQUEST_GIB + spare_gib, served=served)
    assert (call is not None) == close
    assert not call or ("refused" in call.text) != served


def test_a_utilization_that_is_barely_free_is_close():
    assert "--gpu-memory-utilization" in call_of(f"{EAGER} --gpu-memory-utilization 0.98", GIB).text


@pytest.mark.parametrize(
    ("flags", "headroom", "pool_gib", "change"),
    [
        (PINNED, 100 * MIB, 7, ("--kv-cache-memory-bytes", "down")),
        (f"{EAGER} --gpu-memory-utilization 0.95", 100 * MIB, 7.5, ("--gpu-memory-utilization", "down")),
        (f"{EAGER} --gpu-memory-utilization 0.71", 6 * GIB, REQUEST_GIB + 0.05, ("--gpu-memory-utilization", "up")),
    ],
)
def test_a_close_call_has_a_fix(flags, headroom, pool_gib, change):
    model, loads = started(flags, headroom, pool_gib=pool_gib)
    call = close_call(model, known_error(model, CARDS["RTX-4090"]), loads, True)
    assert change in [(each.name, each.direction) for each in fixes_for_close_call(model, call)[0].changes]


@pytest.mark.parametrize(
    ("flags", "version", "headroom_mib", "may_fail"),
    [
        ("", "0.19.0", 300, True),
        ("", "0.19.0", 2000, False),
        ("--enforce-eager", "0.19.0", 300, False),
        ("--kv-cache-memory-bytes 6G", "0.19.0", 300, False),
        ("", "0.35.0", 300, False),
    ],
)
def test_a_restart_is_tried_only_where_its_larger_pool_could_take_the_headroom(flags, version, headroom_mib, may_fail):
    assert restart_may_fail(*started(flags, headroom_mib * MIB, version), 0) == may_fail
