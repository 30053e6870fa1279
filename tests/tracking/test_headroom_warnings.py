import pytest

from oomwatch.records.ledger import Ledger
from oomwatch.tracking.headroom_warnings import headroom_warnings
from tests.support.made_cases import SHAPE_7B, gib, launch


def warnings(headroom, total=24, arguments="", shape=SHAPE_7B, version="0.19.0", **parts):
    ledger = Ledger(
        gpu=0, total_bytes=gib(total), headroom_bytes=gib(headroom), **{"activation_bytes": gib(0.6)} | parts
    )
    return headroom_warnings(launch(arguments, version), ledger, shape)


@pytest.mark.parametrize("total", [4, 8, 24, 80, 180])
def test_a_server_at_92_percent_warns_of_nothing(total):
    assert warnings(0.08 * total, total, "--max-num-batched-tokens 65536") == []


def test_the_extensible_caches_own_margin_is_enough():
    assert warnings(1, 180, shape=None, version="0.35.0") == []


def test_too_little_for_a_prefill():
    (warning,) = warnings(0.1, arguments="--gpu-memory-utilization 0.98", shape=None)
    assert (warning.kind, warning.gpu) == ("low_headroom", 0)
    assert "long prompt" in warning.summary and "restart with --gpu-memory-utilization 0.9" in warning.advice


def test_too_little_for_prompt_logprobs_unless_they_are_computed_in_pieces():
    (warning,) = warnings(0.7)
    assert "2,048 tokens x 152,064 vocabulary" in warning.summary
    assert warnings(0.7, version="0.33.0") == []


def test_the_advice_fits_the_server():
    assert "--kv-cache-memory-bytes" in warnings(0.1, arguments="--kv-cache-memory-bytes 6G")[0].advice
    pool = {"kv_pool_bytes": gib(1.8), "weights_bytes": gib(19.5)}
    pool["basis"] = dict.fromkeys(pool, "measured")
    assert "--max-model-len" in warnings(0.1, arguments="--max-model-len 32768 --enforce-eager", **pool)[0].advice


def test_missing_figures_warn_of_nothing():
    assert warnings(None) == warnings(0.1, total=None) == warnings(0.7, shape=None) == []
