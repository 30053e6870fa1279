"""A stand-in for vLLM's worker, on real PyTorch. It loads plugins as vLLM does, and its tensors have the sizes asked for.

Each line of its input is a JSON list: a method of `Engine`, and its options. It answers each with a line of JSON.
"""

import json
import sys
from importlib.metadata import entry_points

import torch
from stand_in_worker import MIB, RELEASES, Scheduler, modules, new

# About a second of the GPU's clock.
BUSY_CYCLES = 2 * 10**9


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


class Runner:
    def execute_model(self, output):
        if not output.total_num_scheduled_tokens:
            return output
        output.forward()
        self.sample = output.sample
        return None

    def sample_tokens(self, _grammar):
        self.sample()


class Worker:
    __module__ = "vllm.v1.worker.gpu_worker"
    rank, device = 0, torch.device("cuda:0")

    def init_device(self):
        self.model_runner, self.weights = Runner(), take(1024 * MIB).zero_()

    def compile_or_warm_up_model(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            take(256 * MIB).zero_()


class Engine:
    def __init__(self):
        found, wrapper_class = modules(RELEASES[-1], torch)
        sys.modules.update(found)
        for plugin in entry_points(group="vllm.general_plugins", name="oomwatch_probe"):
            plugin.load()()
        assert not torch.cuda.is_initialized(), "the plugin started CUDA"
        self.worker, self.scheduler, self.held = Worker(), Scheduler(RELEASES[-1]), []
        wrapper_class(self.worker).init_device()
        self.worker.compile_or_warm_up_model()

    def prefill(self, id, forward, sampler):
        self._step(id, 1000, lambda: take(forward).zero_(), lambda: take(sampler).zero_())
        return self._rest()

    def replay(self, id, sampler):
        self._step(id, 1, self.worker.graph.replay, lambda: take(sampler).zero_())
        return self._rest()

    def run_ahead(self):
        """Give the GPU a long step, and two more behind it. PyTorch raises if anything waits for the GPU."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first launch of a kernel may wait for the GPU, to load it.
        torch.cuda._sleep(1)
        torch.cuda.set_sync_debug_mode("error")
        self._step("long", 1000, lambda: (began.record(), torch.cuda._sleep(BUSY_CYCLES)), ended.record)
        for _ in range(2):
            self._step("long", 1, lambda: None, lambda: None)
        still_busy = not ended.query()
        torch.cuda.set_sync_debug_mode("default")
        return {**self._rest(), "still_busy": still_busy, "seconds": began.elapsed_time(ended) / 1000}

    def fragment(self, segment, hole):
        """Fill the GPU with segments, each of which is in use but for one hole."""
        torch.cuda.empty_cache()
        holes = []
        while torch.cuda.mem_get_info()[0] > segment + 64 * MIB:
            take(segment)
            holes.append(take(hole))
            self.held.append(take(segment - hole))
        return {"holes": len(holes)}

    def _step(self, id, tokens, forward, sample):
        """More than one token is a new request's prompt."""
        output = self.scheduler.step(new(id, tokens)) if tokens > 1 else self.scheduler.step(decoding=[id])
        output.forward, output.sample = forward, sample
        self.worker.model_runner.execute_model(output)
        self.worker.model_runner.sample_tokens(None)

    def _rest(self):
        """vLLM follows its last step with an empty one."""
        torch.cuda.synchronize()
        self.worker.model_runner.execute_model(self.scheduler.step())
        return {"allocated": torch.cuda.memory_allocated()}


if __name__ == "__main__":
    engine = Engine()
    for method, options in map(json.loads, sys.stdin):
        print(json.dumps(getattr(engine, method)(**options)), flush=True)
