"""Whatever happens to the probe or the daemon, the worker goes on as it would without them."""

import ast
import gc
import sys
import weakref

import pytest

from oomwatch.engine.releases import PROBED
from oomwatch.engine.version import NEWEST
from oomwatch.probe.oomwatch_probe import ANY_VERSION_VARIABLE, SOCKET_VARIABLE, gpu, hooks, link, meter, reporter, step
from oomwatch.records.probe import ProbeStart, ProbeSteps
from oomwatch.sources.probe.messages import Loading, TurnedOff
from oomwatch.sources.probe.setup import PLUGIN_FOLDER
from tests.support.stand_in_worker import FORWARD, OOM_TEXT, RESIDENT, new, warm_up


def test_it_is_python_3_9_with_only_the_standard_library_and_pytorch():
    trees = [ast.parse(path.read_text(), feature_version=(3, 9)) for path in PLUGIN_FOLDER.glob("*/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_without_its_variable_it_patches_nothing(unstarted, monkeypatch):
    monkeypatch.delenv(SOCKET_VARIABLE)
    real = unstarted.wrapper_class.init_device
    unstarted.start().step(new("a", 10))
    assert (unstarted.wrapper_class.init_device, unstarted.torch.calls) == (real, [])


def test_the_peak_counter_is_vllms_until_the_pool_is_sized(unstarted):
    worker = unstarted.init_device().worker
    assert worker.compile_or_warm_up_model() == RESIDENT + 1000 * FORWARD
    if worker.release == "0.35.0":
        unstarted.step(new("before the pool is extended", 10))
        assert len(unstarted.go_idle(Loading)) == 1
    assert unstarted.torch.calls == []


def test_a_second_load_and_a_second_warm_up_count_no_step_twice(unstarted):
    hooks.install()
    probed = unstarted.start()
    warm_up(probed.worker)
    assert probed.torch.calls == []
    probed.step(new("a", 10))
    assert [steps.count for steps in probed.go_idle(ProbeSteps)] == [1]


def test_a_dropped_worker_is_freed_at_once(probed):
    probed.step(new("a", 10))
    runner = weakref.ref(probed.worker.model_runner)
    gc.disable()
    try:
        del probed.worker
        assert runner() is None
    finally:
        gc.enable()
    assert len(probed.received(ProbeSteps)) == 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (hooks, "_wrapper_class"),
        (gpu.Gpu, "__init__"),
        (hooks.Hooks, "_disarm"),
        (hooks.Hooks, "_note_graphs"),
        (hooks, "startup_memory"),
        (hooks.Hooks, "_wrap_part"),
        (gpu.Gpu, "on_failed_allocation"),
        (meter.Meter, "begin"),
        (meter.Meter, "enter"),
        (meter.Meter, "end"),
        (meter.Meter, "note_failed_allocation"),
        (meter.Meter, "fail"),
        (step.Fold, "describe"),
    ],
)
def test_an_error_in_any_hook_turns_it_off_and_is_said_once(unstarted, monkeypatch, capsys, owner, name):
    def broken(*_):
        raise ValueError("a secret")

    monkeypatch.setattr(owner, name, broken)
    probed = unstarted.start()
    assert [probed.step(new(id, 10, prompt_logprobs=1)) for id in "ab"] == ["tokens", "tokens"]
    with pytest.raises(RuntimeError) as raised:
        probed.step(new("huge", 200_000))
    assert (str(raised.value), raised.value.__context__) == (OOM_TEXT, None)
    assert capsys.readouterr().err == "oomwatch: the probe turned itself off (ValueError); vLLM goes on\n"
    assert probed.received()[-1] == TurnedOff("ValueError")
    probed.torch.calls.clear()
    assert (probed.step(new("c", 10)), probed.torch.calls) == ("tokens", [])


def test_a_link_that_raises_and_a_closed_standard_error_do_no_harm(probed, monkeypatch):
    monkeypatch.setattr(link.Link, "send", None)
    monkeypatch.setattr(sys, "stderr", object())
    probed.flush()
    assert probed.step(new("a", 10)) == "tokens"


def test_a_batch_of_another_shape_is_named(probed):
    output = probed.scheduler.step(new("a", 10))
    del output.finished_req_ids
    assert probed.worker.take_step(output) == "tokens"
    assert "finished_req_ids" in probed.received(TurnedOff)[0].reason


@pytest.mark.parametrize(
    ("version", "anyway", "on"),
    [
        ("0.8.5.post1", "", True),
        (f"0.{NEWEST[1]}.9rc1.dev5+gabc", "", True),
        ("0.8.4", "", False),
        ("dev", "", False),
        ("1.0.0", "0", False),
        (f"0.{NEWEST[1] + 1}.0", "", False),
        (f"0.{NEWEST[1] + 1}.0", "1", True),
    ],
)
def test_it_stays_off_in_a_version_that_it_doesnt_know_unless_told(unstarted, monkeypatch, version, anyway, on):
    sys.modules["vllm"].__version__ = version
    monkeypatch.setenv(ANY_VERSION_VARIABLE, anyway)
    unstarted.start().step(new("a", 10))
    assert bool(unstarted.torch.calls) == on
    assert unstarted.go_idle(TurnedOff) == [TurnedOff(f"it doesn't know vLLM {version}")] * (not on)


def test_the_reports_know_where_it_runs():
    assert (PROBED.since, PROBED.before) == (hooks.OLDEST, (0, hooks.NEWEST_MINOR[1] + 1, 0))


def test_a_version_too_old_to_patch_is_named(unstarted):
    sys.modules["vllm"].__version__ = "0.6.3"
    del unstarted.wrapper_class.init_device
    hooks.install()
    assert unstarted.received() == [TurnedOff("it doesn't know vLLM 0.6.3")]


def test_it_stays_off_on_a_cpu(unstarted):
    unstarted.worker.device.type = "cpu"
    assert unstarted.start().received() == [TurnedOff("it needs a CUDA GPU")]


def test_it_stays_off_in_engine_v0(unstarted, monkeypatch):
    monkeypatch.setattr(type(unstarted.worker), "__module__", "vllm.worker.worker")
    assert unstarted.start().received() == [TurnedOff("it needs vLLM's engine V1")]


def test_steps_that_a_stalled_daemon_has_no_room_for_are_counted(probed):
    for number in range(400):
        probed.step(new(str(number), 10))
        probed.step(finished=[str(number)])
        probed.flush()
    taken = len(probed.received(ProbeSteps))
    probed.step(new("later", 10))
    assert 0 < taken < 400
    assert probed.go_idle(ProbeSteps)[0].dropped == 400 - taken


def test_a_daemon_that_comes_back_hears_of_the_start_first(probed):
    probed.go_idle(ProbeStart)
    probed.stop_daemon()
    for id in "ab":
        assert probed.step(new(id, 10)) == "tokens"
        probed.step()
        probed.flush()
    probed.start_daemon()
    probed.step(new("c", 10))
    start, steps = probed.go_idle(object)
    assert (type(start), steps.count, steps.dropped) == (ProbeStart, 1, 2)
    probed.now += reporter.STATE_SECONDS
    assert [type(each) for each in probed.go_idle(object)] == [ProbeStart]
