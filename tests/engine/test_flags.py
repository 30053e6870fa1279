import pytest

from oomwatch.engine.flags import (
    canonical,
    effective,
    effective_bool,
    effective_int,
    flag_exists,
    parse_int,
    size_for_defaults,
)
from oomwatch.engine.version import engine_of, parse_version
from oomwatch.records.launch import Launch
from oomwatch.records.units import GIB


def launch(version, **more):
    return Launch(version=version, flags_complete=True, **more)


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("v0.6.3.post1", (0, 6, 3)),
        ("0.10.1rc2.dev5+gabc", (0, 10, 1)),
        ("0.32.0+cpu", (0, 32, 0)),
        ("0.19", (0, 19, 0)),
        ("0.1.dev9038+g1234", None),
        ("dev", None),
        (None, None),
    ],
)
def test_versions(text, version):
    assert parse_version(text) == version


def test_the_engine_follows_the_version_unless_it_was_chosen():
    assert [engine_of(launch(version)) for version in ("0.7.3", "0.8.5", None)] == ["V0", "V1", None]
    assert engine_of(launch("0.8.5", env={"VLLM_USE_V1": "0"})) == "V0"
    assert engine_of(launch("0.19.0", env={"VLLM_USE_V1": "0"})) == "V1"


def test_spellings_of_a_flag():
    assert set(map(canonical, ("-tp", "tensor_parallel_size", "--tensor_parallel_size"))) == {"--tensor-parallel-size"}
    assert canonical("--kv-cache-memory") == "--kv-cache-memory-bytes"


@pytest.mark.parametrize(
    ("flag", "version", "exists"),
    [
        ("--kv-cache-memory-bytes", (0, 10, 1), False),
        ("--kv-cache-memory-bytes", (0, 10, 2), True),
        ("--kv-cache-memory-bytes", None, None),
        ("--kv-cache-memory-bytes", (0, 99, 0), True),
        ("--swap-space", (0, 17, 0), True),
        ("--swap-space", (0, 17, 1), None),
        ("--swap-space", (0, 18, 0), False),
        ("--max-num-seqs", None, True),
        ("--device-memory-utilization", (0, 30, 0), False),
        ("--device-memory-utilization", (0, 31, 0), True),
        ("--disable-log-requests", (0, 32, 0), False),
        ("--disable-log-requests", (0, 33, 0), True),
        ("--enable-sliding-window", (0, 35, 0), True),
        ("--spec-model", (0, 21, 0), False),
        ("--spec-model", (0, 22, 0), True),
        ("--no-enable-prefix-caching", (0, 19, 0), True),
        ("--enable-flash-attn", None, False),
        ("--a-plugins-flag", (0, 19, 0), None),
    ],
)
def test_which_version_has_a_flag(flag, version, exists):
    assert flag_exists(flag, version) is exists


def test_sizes_are_read_as_vllm_reads_them():
    texts = ("8k", "8K", "1.5G", "25.6k", "4096", "-1", "auto", "nan", "1.5", "", None)
    assert list(map(parse_int, texts)) == [8000, 8192, 3 * GIB // 2, 25600, 4096, -1, *[None] * 5]


def test_reported_wins_over_set_and_set_over_default():
    both = launch("0.19.0", flags={"--max-model-len": "-1", "--dtype": "half"}, resolved={"--max-model-len": "900"})
    assert [effective(both, flag) for flag in ("--max-model-len", "--dtype", "-tp")] == ["900", "half", "1"]


def test_a_fragment_of_a_log_has_no_defaults():
    assert effective(Launch(version="0.19.0"), "--gpu-memory-utilization") is None


@pytest.mark.parametrize(
    ("version", "flags", "share"),
    [
        ("0.19.0", {}, "0.9"),
        ("0.20.0", {}, "0.92"),
        ("0.34.0", {}, "1.0"),
        ("0.34.0", {"--kv-cache-memory-bytes": "1G"}, "0.92"),
        ("0.34.0", {"--enable-extensible-kv-cache": "false"}, "0.92"),
        (None, {}, None),
    ],
)
def test_default_utilization(version, flags, share):
    assert effective(launch(version, flags=flags), "--gpu-memory-utilization") == share


@pytest.mark.parametrize(("version", "tokens"), [("0.6.3", 16), ("0.33.0", 16), ("0.34.0", 64), (None, 16)])
def test_default_block_size(version, tokens):
    assert effective_int(launch(version), "--block-size") == tokens


@pytest.mark.parametrize(
    ("given", "gib", "limits"),
    [
        (launch("0.19.0"), 24, (256, 2048)),
        (launch("0.19.0"), 79, (1024, 8192)),
        (launch("0.30.0"), 178, (1024, 16384)),
        (launch("0.19.0"), None, (None, None)),
        # An A100 shows itself by its default.
        (launch("0.19.0", resolved={"--max-num-batched-tokens": "2048"}), 79, (256, 2048)),
        (launch("0.19.0", flags={"--performance-mode": "throughput"}), 24, (512, 4096)),
        (launch("0.19.0", embedded=True), 24, (256, 8192)),
        (launch("0.19.0", embedded=True), 79, (1024, 16384)),
        (launch("0.19.0", embedded=True, resolved={"--max-num-batched-tokens": "8192"}), 79, (256, 8192)),
        (launch("0.7.3", resolved={"--max-model-len": "32768"}), 79, (256, 32768)),
        (launch("0.7.3", resolved={"--max-model-len": "131072"}), 79, (256, 2048)),
    ],
)
def test_default_limits_of_a_batch(given, gib, limits):
    flags = ("--max-num-seqs", "--max-num-batched-tokens")
    assert tuple(effective_int(given, flag, gib and gib * GIB) for flag in flags) == limits


@pytest.mark.parametrize(
    ("version", "name", "sequences"),
    [
        ("0.35.0", "NVIDIA H100", 1024),
        ("0.35.0", "NVIDIA A100-SXM4-80GB", 256),
        ("0.8.5", "NVIDIA A100-SXM4-80GB", 1024),
        ("0.33.0", "NVIDIA GB10", 256),
        ("0.32.0", "NVIDIA GB10", 1024),
    ],
)
def test_some_large_cards_have_a_small_cards_limits(version, name, sequences):
    given = launch(version, flags={"--max-num-batched-tokens": "8192"})
    assert effective_int(given, "--max-num-seqs", size_for_defaults(given, name, 79 * GIB)) == sequences


def test_prefix_caching_is_on_only_in_v1():
    assert [effective_bool(launch(version), "--enable-prefix-caching") for version in ("0.7.3", "0.9.0")] == [
        False,
        True,
    ]
