"""Where the probe attaches to vLLM. None of these places is public API."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

from . import ANY_VERSION_VARIABLE, NEWEST_MINOR, OLDEST, SOCKET_VARIABLE
from .batch import Batch
from .gpu import Gpu
from .meter import Meter
from .reporter import Reporter, Unsupported
from .startup import find, identity, startup_memory
from .step import ENCODER, FORWARD, LOGPROBS, SAMPLER

# From 0.11.1, and before.
_WRAPPER_MODULES = ("vllm.v1.worker.worker_base", "vllm.worker.worker_base")
# Parts of a step, each with the test of whether a batch has it, and its methods in the model runners V1 and V2.
_PARTS: tuple[tuple[int, Callable[[Batch], object], tuple[str, ...]], ...] = (
    (ENCODER, lambda batch: batch.media, ("_execute_mm_encoder", "model_state.encoder_runner.execute_mm_encoder")),
    (
        LOGPROBS,
        Batch.has_prompt_logprobs,
        ("_get_prompt_logprobs_dict", "prompt_logprobs_worker.compute_prompt_logprobs"),
    ),
    # A draft model runs after the sampler, but on the prompt's tokens too.
    (FORWARD, lambda batch: batch.prompts, ("drafter.propose", "speculator.propose")),
)


def install() -> None:
    """vLLM calls this in each of its processes. Some will fork, so it starts no thread and leaves CUDA alone."""
    if address := os.environ.get(SOCKET_VARIABLE):
        Reporter(address).safely(_patch_wrapper, address)


def _patch_wrapper(address: str) -> None:
    try:
        wrapper_class = _wrapper_class()
        real = wrapper_class.init_device
    except (ImportError, AttributeError):
        # The version is the better reason. Where the patch works, each worker gives it instead of each process.
        _check_version()
        raise

    @functools.wraps(real)
    def probed(wrapper: Any, *arguments: Any, **options: Any) -> Any:
        result = real(wrapper, *arguments, **options)
        reporter = Reporter(address)
        reporter.safely(lambda: Hooks(wrapper.worker, reporter))
        return result

    if not hasattr(real, "has_probe"):
        vars(probed)["has_probe"] = True
        wrapper_class.init_device = probed


def _wrapper_class() -> Any:
    for name in _WRAPPER_MODULES:
        if found := find(importlib.import_module(name), "WorkerWrapperBase"):
            return found
    raise Unsupported("this vLLM has no WorkerWrapperBase")


def _check_version() -> None:
    text = str(find(sys.modules.get("vllm"), "__version__"))
    version = tuple(map(int, re.findall(r"\d+", text)[:3]))
    if not (version >= OLDEST and version[:2] <= NEWEST_MINOR) and os.environ.get(ANY_VERSION_VARIABLE) != "1":
        raise Unsupported(f"it doesn't know vLLM {text}")


def _nothing(*_: Any) -> None:
    pass


class Hooks:
    """One worker's. vLLM sizes its pool by the peak counter, so nothing is measured until that is done."""

    def __init__(self, worker: Any, reporter: Reporter) -> None:
        self._worker, self._reporter = weakref.ref(worker), reporter
        self._armed = False
        self._graph_bytes: int | None = None
        reporter.start()
        # Unlike `atexit`, this also runs where a child process ends.
        Finalize(worker, reporter.close, exitpriority=0)
        _check_version()
        if not any(each.__module__.startswith("vllm.v1.") for each in type(worker).__mro__):
            raise Unsupported("it needs vLLM's engine V1")
        if find(worker, "device.type") != "cuda":
            raise Unsupported("it needs a CUDA GPU")
        self._gpu = Gpu(worker.device.index)
        self._meter = Meter(self._gpu)
        self._wrap(worker, "compile_or_warm_up_model", self._disarm, self._after_warm_up)
        if hasattr(worker, "extend_kv_cache"):
            self._wrap(worker, "extend_kv_cache", self._disarm, self._arm)
        if find(worker, "model_runner.capture_model"):
            self._wrap(worker, "model_runner.capture_model", after=self._note_graphs)

    def _wrap(
        self,
        root: Any,
        path: str,
        before: Callable[..., None] = _nothing,
        after: Callable[[Any], None] = _nothing,
        failed: Callable[[Exception], None] = _nothing,
    ) -> None:
        """Replace a method on its instance. Arguments, result and error pass through unchanged."""
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, root)
        real, safely = getattr(owner, name), self._reporter.safely
        # A bound method in its own instance would be a cycle, which keeps GPU memory until a collection.
        instance = weakref.ref(owner) if getattr(real, "__self__", None) is owner else None
        function = real.__func__ if instance else real

        def probed(*arguments: Any, **options: Any) -> Any:
            safely(before, arguments, options)
            try:
                result = function(instance(), *arguments, **options) if instance else function(*arguments, **options)
            except Exception as error:
                safely(failed, error)
                raise
            safely(after, result)
            return result

        setattr(owner, name, probed)

    def _note_graphs(self, size: Any) -> None:
        self._graph_bytes = size

    def _disarm(self, *_: Any) -> None:
        self._armed = False

    def _after_warm_up(self, _: Any) -> None:
        # An extensible pool gets its final size in a call that follows.
        if self._reporter.meter or find(self._worker(), "model_runner.extensible_kv_cache") is None:
            self._arm()

    def _arm(self, *_: Any) -> None:
        worker: Any = self._worker()
        reporter = self._reporter
        reporter.worker = identity(worker, self._gpu)
        reporter.announce(startup_memory(worker, self._gpu, self._graph_bytes))
        self._meter.note_graph_pools()
        if reporter.meter is None:
            reporter.meter = self._meter
            self._wrap_steps(worker.model_runner)
            self._gpu.on_failed_allocation(functools.partial(reporter.safely, self._meter.note_failed_allocation))
        self._armed = True

    def _wrap_steps(self, runner: Any) -> None:
        meter, failed = self._meter, self._reporter.report_failure
        self._wrap(runner, "execute_model", self._begin, self._end_if_whole, failed)
        if hasattr(runner, "sample_tokens"):
            self._wrap(runner, "sample_tokens", lambda *_: meter.enter(SAMPLER), lambda _: meter.end(), failed)
        else:
            # Before 0.11.1 a step is one call.
            self._wrap(runner, "sampler.forward", lambda *_: meter.enter(SAMPLER))
        if hasattr(runner, "pool"):
            self._wrap(runner, "pool", after=lambda _: meter.end(), failed=failed)
        for part, has_it, paths in _PARTS:
            for path in paths:
                if find(runner, path):
                    self._wrap_part(runner, path, part, has_it)

    def _wrap_part(self, runner: Any, path: str, part: int, has_it: Callable[[Batch], object]) -> None:
        meter, outer = self._meter, FORWARD

        def enter(*_: Any) -> None:
            nonlocal outer
            if step := meter.step:
                outer = step.part
                if has_it(step.batch):
                    meter.enter(part)

        self._wrap(runner, path, enter, lambda _: meter.enter(outer))

    def _begin(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # An idle data-parallel engine runs dummy batches, to keep in step with the others.
        if self._armed and not options.get("dummy_run"):
            self._meter.begin(arguments[0] if arguments else options["scheduler_output"])

    def _end_if_whole(self, result: Any) -> None:
        """After None, the step goes on in `sample_tokens` or `pool`."""
        if result is not None:
            self._meter.end()
