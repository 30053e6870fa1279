import lzma
from pathlib import Path

import pytest

from oomwatch.logs.parser import LogParser
from oomwatch.records.observation import LogChunk
from oomwatch.records.units import GIB, MIB
from oomwatch.sources.recording import read_recording
from oomwatch.tracking.explanation import explain_runs
from tests.support.starts import explained

PROFILE = (1.0, 0.35)


def last(*starts):
    """Return the last start's comparison, and its warning's text if it has one."""
    explanation = explained(*starts)
    warnings = [f"{each.summary} {each.advice}" for each in explanation.warnings if each.kind == "shrunk"]
    assert len(explanation.starts) == len(starts) and len(warnings) < 2
    return explanation.starts[-1].comparison, next(iter(warnings), None)


def in_gib(sizes):
    return {part: round(size / GIB, 2) for part, size in sizes.items()}


def test_an_upgrade_that_costs_pool_names_the_parts_that_grew_and_what_changed():
    new = {"version": "0.19.1", "pool": 4.8, "weights": 14.45, "profile": (2.0, 0.35), "max_num_seqs": 512}
    comparison, warning = last({"profile": PROFILE}, new)
    assert comparison.pool_loss_bytes == pytest.approx(1.2 * GIB, abs=MIB) and comparison.headroom_loss_bytes is None
    assert in_gib(comparison.grown_bytes) == {"activation_bytes": 1.0, "weights_bytes": 0.2}
    assert "4.8 GiB, down from 6 GiB (48,000 tokens, down from 60,000)" in warning
    assert "vLLM from 0.19.0 to 0.19.1 and --max-num-seqs set to 512" in warning
    assert "explains" not in warning and "assumes" not in warning


@pytest.mark.parametrize("new", [{"pool": 5.99}, {"pool": 5.9, "weights": 14.35}, {"pool": 7}, {"graphs": 0.55}])
def test_rounding_and_a_larger_pool_are_no_loss(new):
    comparison, warning = last({}, {"version": "0.19.1", **new})
    assert (comparison.summary, warning) == (None, None)
    assert [change.name for change in comparison.changes] == ["version"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"model": "example/larger", "pool": 3}),
        ({"model": "/mnt/models"}, {"model": "/mnt/models", "weights": 17, "pool": 3}),
        ({"model": "/m", "served_model_name": "a"}, {"model": "/m", "served_model_name": "b", "pool": 5}),
        ({"tensor_parallel_size": 2, "weights": 7.2, "pool": 13}, {}),
        ({"nnodes": 2}, {"nnodes": 2, "node_rank": 1, "headless": True, "pool": 5}),
        ({"pool": 54}, {}),
        ({"pool": 12.3}, {}),
        ({"profile": PROFILE}, {"profile": PROFILE, "total": 22.03, "pool": 4.2}),
        ({"pool": 8.5}, {"profile": PROFILE}),
    ],
    ids=["model", "same folder", "renamed", "split", "node", "80 GiB", "32 GiB", "L4", "more than this card holds"],
)
def test_another_model_split_or_card_is_not_compared(old, new):
    assert last(old, new) == (None, None)


def test_the_baseline_is_the_last_start_that_served_this_model():
    starts = ({"pool": 6.5}, {}, {"model": "example/other", "pool": 9}, {"pool": 2, "serves": False}, {"pool": 5})
    comparison, warning = last(*starts)
    assert comparison.start_id == explained(*starts).starts[1].id and comparison.pool_loss_bytes == GIB
    assert "assumes the same GPU" in warning and "No change of version or flags" in warning


@pytest.mark.parametrize("known", [{}, {"profile": PROFILE}])
@pytest.mark.parametrize(
    ("new", "flag"),
    [
        ({"gpu_memory_utilization": 0.8, "pool": 3.6}, "--gpu-memory-utilization went from 0.9 to 0.8"),
        ({"kv_cache_memory_bytes": 2 * GIB, "pool": 2}, "--kv-cache-memory-bytes asks"),
    ],
)
def test_a_pool_that_a_flag_made_smaller_is_told_as_that_without_a_warning(known, new, flag):
    comparison, warning = last(known, known | new)
    assert flag in comparison.summary and warning is None and not comparison.grown_bytes


def test_a_lower_utilization_does_not_hide_a_loss_beyond_it():
    new = {"gpu_memory_utilization": 0.85, "pool": 3.8, "profile": (2.0, 0.35)}
    comparison, warning = last({"profile": PROFILE}, new)
    assert "takes about 1.2 GiB" in warning and in_gib(comparison.grown_bytes) == {"activation_bytes": 1.0}


def test_a_pool_that_a_new_version_served_with_counts_even_if_it_was_never_extended():
    warning = last({}, {"version": "0.35.0", "pool": 5})[1]
    assert "5 GiB, down from 6 GiB" in warning and "after the warm-up" not in warning


def test_a_part_that_one_log_lacks_has_not_grown():
    comparison, warning = last({}, {"version": "0.19.1", "pool": 5, "profile": (2.0, 0.35)})
    assert not comparison.grown_bytes and "1 GiB may have gone to the activations" in warning
    assert "or the GPU is smaller" in warning


def test_graphs_that_a_version_charges_to_the_pool_have_not_grown():
    same = {"gpu_memory_utilization": 0.9, "graphs": 0.9, "graph_estimate": 0.8}
    comparison, warning = last(same, same | {"version": "0.21.0", "pool": 5.2})
    assert "now pays for the CUDA graphs (819 MiB)" in warning and "activations" not in warning
    assert not comparison.grown_bytes


def test_parts_that_versions_split_differently_are_compared_together():
    same = {"gpu_memory_utilization": 0.9, "enforce_eager": True, "graphs": 0}
    old, new = {"version": "0.27.0", "profile": (1.0, 0.35)}, {"version": "0.28.0", "profile": (0.5, 1.35), "pool": 5.5}
    comparison, _ = last(same | old, same | new)
    assert in_gib(comparison.grown_bytes) == {"activation_and_non_torch_bytes": 0.5}


def test_a_lost_compile_cache_is_told_without_a_warning_unless_it_cannot_be_the_whole_reason():
    comparison, warning = last({}, {"pool": 5, "compiled": True})
    assert "compiled the model" in comparison.summary and warning is None
    assert "compiled the model" in last({}, {"pool": 5, "compiled": True, "version": "0.19.1"})[1]
    assert last({}, {"pool": 4, "compiled": True})[1]
    assert "compiled" not in last({"compiled": True}, {"pool": 5, "compiled": True})[1]
    assert "compiled" not in last({"version": "0.10.0"}, {"version": "0.10.0", "pool": 5, "compiled": True})[1]


@pytest.mark.parametrize(("pool", "loss"), [(6, None), (5, GIB)])
def test_the_restart_after_an_upgrade_shows_whether_compiling_was_the_reason(pool, loss):
    new = {"version": "0.19.1"}
    comparison, _ = last({}, new | {"pool": 4.5, "compiled": True}, new | {"pool": pool})
    assert comparison.pool_loss_bytes == loss


@pytest.mark.parametrize("known", [{}, {"profile": PROFILE}])
def test_graphs_outside_the_budget_take_headroom(known):
    comparison, warning = last(known, known | {"version": "0.19.1", "graphs": 1.5})
    assert comparison.headroom_loss_bytes == GIB and comparison.pool_loss_bytes is None
    assert comparison.grown_bytes == {"cuda_graph_bytes": GIB} and "rehearse" in warning


def test_memory_that_was_held_before_the_weights_takes_headroom():
    comparison, _ = last({"profile": PROFILE}, {"profile": PROFILE, "context": 1.5})
    assert (comparison.headroom_loss_bytes, comparison.grown_bytes) == (GIB, {"context_and_other_processes_bytes": GIB})


def test_headroom_that_a_flag_gave_to_the_pool_is_told_as_that_without_a_warning():
    comparison, warning = last({"profile": PROFILE}, {"profile": PROFILE, "gpu_memory_utilization": 0.95, "pool": 7.2})
    assert comparison.headroom_loss_bytes == pytest.approx(1.2 * GIB, abs=MIB) and warning is None
    assert "from 0.9 to 0.95, which gives about 1.2 GiB to the pool" in comparison.summary


def test_headroom_that_a_new_default_or_more_than_the_flag_took_gives_a_warning():
    old = {"profile": PROFILE, "graphs": 0, "enforce_eager": True}
    assert "The default of" in last(old, old | {"version": "0.21.0", "pool": 6.48, "share": 0.92})[1]
    assert last(old, old | {"gpu_memory_utilization": 0.92, "pool": 6.48, "context": 1.0})[1]


def test_a_failed_start_has_no_pool_but_its_report_says_how_much_less_was_left_for_one():
    explanation = explained({}, {"version": "0.19.1", "weights": 20.75, "pool": -0.5, "serves": False})
    failed, (report,) = explanation.starts[-1], explanation.reports
    assert (failed.outcome, failed.cause, failed.incident_id) == ("failed", "no_kv_budget", report.incident.id)
    assert not failed.ledger.kv_pool_bytes and not failed.served and not explanation.warnings
    assert "nothing, down from 6 GiB. What grew: the weights by 6.5 GiB" in report.incident.comparison.summary


def recorded(*names):
    parser = LogParser(offline=True)
    for name in names:
        with lzma.open(Path(__file__).parents[1] / "drills" / "recordings" / f"{name}.jsonl.xz", "rt") as lines:
            parser.feed(b"".join(each.data for each in read_recording(lines) if isinstance(each, LogChunk)))
    parser.finish()
    return explain_runs([*parser.take_finished(), parser.run], lambda model: None)


def test_one_command_on_two_real_versions():
    """Their logs give 7.44 and 6.84 GiB. The older one lists no activations, so none are said to have grown."""
    old, new = recorded("wake-up-0.19.0", "wake-up-0.35.0").starts
    assert (old.version, new.version, new.comparison.start_id) == ("0.19.0", "0.35.0", old.id)
    assert new.comparison.pool_loss_bytes == pytest.approx(0.6 * GIB, abs=MIB) and not new.comparison.grown_bytes
    assert recorded("wake-up-0.35.0", "wake-up-0.19.0").starts[1].comparison.summary is None


def test_one_pinned_pool_on_two_real_versions_has_not_shrunk():
    assert recorded("leak-0.19.0", "leak-0.35.0").starts[1].comparison.summary is None
