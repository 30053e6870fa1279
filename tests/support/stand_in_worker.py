"""A worker with the shapes of several vLLM releases, on a made-up PyTorch whose allocator only counts.

`python stand_in_worker.py` is a job that loads its plugins as vLLM does, and takes a step for each line of input.
"""

import contextlib
import json
import sys
import time
from importlib.metadata import entry_points
from types import ModuleType, SimpleNamespace

MIB, GIB = 2**20, 2**30
RELEASES = ["0.8.5", "0.11.0", "0.19.0", "0.35.0"]
UUID = "00000000-0000-4000-8000-000000000000"
RESIDENT = 10 * GIB
# What each part allocates: for a token, a sequence, a prompt token with logprobs, an image and a draft's token.
FORWARD, SAMPLER, LOGPROBS, ENCODER, DRAFT = 128 * 1024, MIB, 2 * MIB, 500 * MIB, 256 * 1024
OOM_TEXT = "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 24.00 GiB"


class Torch:
    """Work keeps the GPU busy after the host has gone on. Nothing here can wait for it."""

    def __init__(self, clock=time.monotonic):
        self.allocated = self.peak = self.reserved = RESIDENT
        self.limit, self.busy_until, self.clock = 24 * GIB, 0, clock
        self.calls, self.observers, self.segments, self.backend = [], [], [], "native"
        self.cuda = SimpleNamespace(
            get_device_properties=lambda _: SimpleNamespace(name="Made up", uuid=UUID, total_memory=24 * GIB),
            get_allocator_backend=lambda: self.backend,
            current_stream=lambda _: "stream",
            memory_snapshot=self._snapshot,
            Event=lambda enable_timing: Event(self),
        )
        self._C = SimpleNamespace(
            _cuda_memoryStats=self._stats,
            _cuda_resetPeakMemoryStats=self._reset,
            _cuda_attach_out_of_memory_observer=self.observers.append,
        )

    def _stats(self, _device):
        self.calls.append("read")
        allocated = {"current": self.allocated, "peak": self.peak}
        return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": {"peak": self.reserved}}}

    def _reset(self, _device):
        self.calls.append("reset")
        self.peak = self.allocated

    def _snapshot(self):
        return [segment(self.allocated), *self.segments]

    def work(self, seconds):
        self.busy_until = max(self.busy_until, self.clock()) + seconds

    @contextlib.contextmanager
    def tensor(self, size):
        if self.allocated + size > self.limit:
            for observer in self.observers:
                observer(0, size, self.limit, self.limit - self.allocated)
            raise RuntimeError(OOM_TEXT)
        self.allocated += size
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)
        try:
            yield
        finally:
            self.allocated -= size

    def use(self, size):
        with self.tensor(size):
            pass


def segment(*sizes, pool=(0, 0), device=0):
    """A negative size is a free block's."""
    blocks = [{"size": abs(size), "state": "inactive" if size < 0 else "active_allocated"} for size in sizes]
    return {"device": device, "segment_pool_id": pool, "blocks": blocks}


class Event:
    def __init__(self, torch):
        self._torch, self._at = torch, None

    def record(self, _stream):
        self._at = max(self._torch.busy_until, self._torch.clock())

    def query(self):
        return self._at <= self._torch.clock()

    def elapsed_time(self, end):
        assert end.query(), "it would wait for the GPU"
        return (end._at - self._at) * 1000


class Part:
    """An object of vLLM's that has one of a step's parts as a method."""

    def __init__(self, **methods):
        vars(self).update(methods)


class Runner:
    """A step is one call, as before 0.11.1. `gpu_seconds` is the next step's time on the GPU."""

    model_memory_usage = 8 * GIB

    def __init__(self, torch):
        self.torch, self.gpu_seconds, self.last_stage, self.pools, self.drafts = torch, 0, True, False, False
        step = self.step = SimpleNamespace(output=None, with_logprobs=set())
        tokens = lambda: step.output.num_scheduled_tokens  # noqa: E731
        self._encode = lambda *_: torch.use(ENCODER * sum(map(len, step.output.scheduled_encoder_inputs.values())))
        self._logprobs = lambda: torch.use(LOGPROBS * sum(n for id, n in tokens().items() if id in step.with_logprobs and n > 1))  # fmt: skip
        self.sampler = Part(forward=lambda: torch.use(SAMPLER * len(tokens())))
        self.name_parts(Part(propose=lambda: torch.use(DRAFT * sum(tokens().values()))))

    def name_parts(self, drafter):
        self._execute_mm_encoder, self._get_prompt_logprobs_dict, self.drafter = self._encode, self._logprobs, drafter

    def parts(self):
        return self._execute_mm_encoder, self._get_prompt_logprobs_dict, self.drafter.propose

    def capture_model(self):
        return GIB // 2

    def execute_model(self, scheduler_output, intermediate_tensors=None, dummy_run=False):
        step = self.step
        step.output = scheduler_output
        if not scheduler_output.total_num_scheduled_tokens:
            return "nothing"
        for request in scheduler_output.scheduled_new_reqs:
            if getattr(request.sampling_params, "prompt_logprobs", None) is not None:
                step.with_logprobs.add(request.req_id)
        self.parts()[0](scheduler_output)
        self.torch.use(FORWARD * scheduler_output.total_num_scheduled_tokens)
        self.torch.work(self.gpu_seconds)
        return self.after_forward() if self.last_stage else "hidden states"

    def after_forward(self):
        return "embeddings" if self.pools else self.sample()

    def sample(self):
        self.sampler.forward()
        self.parts()[1]()
        if self.drafts:
            self.parts()[2]()
        return "tokens"


class SplitRunner(Runner):
    def after_forward(self):
        return "embeddings" if self.pools else None

    def sample_tokens(self, grammar_output):
        return self.sample() if self.last_stage else None


class RunnerV2(SplitRunner):
    def name_parts(self, drafter):
        self.model_state = Part(encoder_runner=Part(execute_mm_encoder=self._encode))
        self.prompt_logprobs_worker, self.speculator = Part(compute_prompt_logprobs=self._logprobs), drafter

    def parts(self):
        encoder, logprobs = self.model_state.encoder_runner, self.prompt_logprobs_worker
        return encoder.execute_mm_encoder, logprobs.compute_prompt_logprobs, self.speculator.propose

    def after_forward(self):
        return None

    def pool(self):
        return "embeddings"


class Worker:
    __module__ = "vllm.v1.worker.gpu_worker"

    def __init__(self, release, torch):
        self.release, self.torch, self.rank = release, torch, 0
        self.device = SimpleNamespace(type="cuda", index=0)
        self.parallel_config = SimpleNamespace(data_parallel_rank=0)
        self.cache_config = SimpleNamespace(num_gpu_blocks=1000)

    def init_device(self):
        self.model_runner = {"0.19.0": SplitRunner, "0.35.0": RunnerV2}.get(self.release, Runner)(self.torch)
        if self.release == "0.8.5":
            self.init_gpu_memory = 23 * GIB
            return
        self.init_snapshot = SimpleNamespace(total_memory=24 * GIB, free_memory=23 * GIB)
        self.requested_memory, self.available_kv_cache_memory_bytes = 21.6 * GIB, 12 * GIB
        if self.release == "0.35.0":
            self.total_consumed, self.cudagraph_memory_estimate = 8 * GIB + 200 * MIB, 400 * MIB
            self.peak_activation_memory = GIB + 400 * MIB
            pool = {"bytes_per_block": 10 * MIB, "reserved_headroom_bytes": GIB, "torch_reserve_growth_bytes": 2 * GIB}
            self.model_runner.extensible_kv_cache = SimpleNamespace(**pool)
        else:
            self.non_torch_memory, self.peak_activation_memory = 200 * MIB, GIB

    def compile_or_warm_up_model(self):
        """Its steps take the real path, and it reads their peak."""
        self.take_step(Scheduler(self.release).step(new("_warmup_0_", 1000)))
        self.model_runner.capture_model()
        return self.torch.peak

    def extend_kv_cache(self, blocks):
        self.cache_config.num_gpu_blocks = blocks

    def take_step(self, output, **options):
        runner = self.model_runner
        result = runner.execute_model(output, None, **options)
        if runner.pools:
            return result or runner.pool()
        if hasattr(runner, "sample_tokens") and output.total_num_scheduled_tokens:
            return runner.sample_tokens(None) or result
        return result


def new(id, prompt_tokens, scheduled=None, images=0, **options):
    defaults = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0, "top_p": 1.0, "top_k": 0}
    sampling = SimpleNamespace(**{**defaults, "stop": ["a secret"], "prompt_logprobs": None, **options})
    fields = {"req_id": id, "prompt_token_ids": [31337] * prompt_tokens, "sampling_params": sampling}
    return SimpleNamespace(**fields, scheduled=scheduled or prompt_tokens, images=images)


class Scheduler:
    def __init__(self, release):
        self._release = release

    def step(self, *new_requests, decoding=(), chunks=None, drafts=None, finished=()):
        chunks, drafts = chunks or {}, drafts or {}
        old = {id: 1 + drafts.get(id, 0) for id in decoding} | chunks
        if self._release == "0.8.5":
            cached = [SimpleNamespace(req_id=id) for id in old]
        elif self._release == "0.11.0":
            cached = SimpleNamespace(req_ids=list(old))
        else:
            cached = SimpleNamespace(req_ids=list(old), num_output_tokens=[int(id not in chunks) for id in old])
        tokens = old | {request.req_id: request.scheduled for request in new_requests}
        return SimpleNamespace(
            scheduled_new_reqs=list(new_requests),
            scheduled_cached_reqs=cached,
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=sum(tokens.values()),
            scheduled_spec_decode_tokens={id: [31337] * count for id, count in drafts.items()},
            scheduled_encoder_inputs={each.req_id: list(range(each.images)) for each in new_requests if each.images},
            finished_req_ids=set(finished),
        )


def modules(release, torch):
    """Return what the probe imports, for `sys.modules`, and the wrapper's class."""

    class WorkerWrapperBase:
        def __init__(self, worker):
            self.worker = worker

        def init_device(self):
            self.worker.init_device()

    found = {name: ModuleType(name) for name in ("vllm.v1.worker.worker_base", "vllm.worker.worker_base")}
    home = "vllm.worker.worker_base" if release in ("0.8.5", "0.11.0") else "vllm.v1.worker.worker_base"
    found[home].WorkerWrapperBase = WorkerWrapperBase
    return {**found, "vllm": SimpleNamespace(__version__=release), "torch": torch}, WorkerWrapperBase


def warm_up(worker):
    peak = worker.compile_or_warm_up_model()
    if worker.release == "0.35.0":
        worker.extend_kv_cache(1100)
    return peak


def main():
    torch, release = Torch(), RELEASES[-1]
    found, wrapper_class = modules(release, torch)
    sys.modules.update(found)
    for plugin in entry_points(group="vllm.general_plugins"):
        plugin.load()()
    worker, scheduler = Worker(release, torch), Scheduler(release)
    wrapper_class(worker).init_device()
    warm_up(worker)
    for line in sys.stdin:
        id, tokens = json.loads(line)
        print(worker.take_step(scheduler.step(new(id, tokens))), flush=True)
        worker.take_step(scheduler.step(finished=[id]))


if __name__ == "__main__":
    main()
