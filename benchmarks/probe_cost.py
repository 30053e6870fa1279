"""The time that the probe adds to a worker's step. It needs PyTorch and a GPU, real or simulated, but no vLLM.

A stand-in worker runs small layers, so that the probe meets cold caches, as in vLLM. It takes 50 steps a second.
The cost is the CPU time of its calls outside its own code, and the sender's share.

python -m benchmarks.probe_cost [--requests 16] [--answer-tokens 80]
python -m oomwatch.gpusim --python .tools/vllm-0.35.0/bin/python -- python -m benchmarks.probe_cost
"""

import argparse
import json
import os
import pickle
import socket
import statistics
import sys
import time
from types import SimpleNamespace

import torch

from oomwatch.probe.oomwatch_probe import ANY_VERSION_VARIABLE
from oomwatch.probe.oomwatch_probe.hooks import Hooks
from oomwatch.probe.oomwatch_probe.reporter import FLUSH_SECONDS, Reporter

LIMIT_MICROSECONDS = 100
STEPS_A_SECOND = 50
STEPS_A_FLUSH = round(STEPS_A_SECOND * FLUSH_SECONDS)


class Runner:
    def __init__(self, layers):
        self.layers, self.own_seconds = layers, 0.0
        self.weight = torch.zeros(512, 512, device="cuda", dtype=torch.float16)

    def execute_model(self, output):
        began = time.thread_time()
        hidden = self.weight.new_zeros(output.total_num_scheduled_tokens, 512)
        for _ in range(self.layers):
            hidden = torch.nn.functional.silu(hidden @ self.weight) + hidden
        self.hidden = hidden
        self.own_seconds += time.thread_time() - began

    def sample_tokens(self, _grammar):
        began = time.thread_time()
        tokens, self.hidden = self.hidden.float().argmax(-1), None
        self.own_seconds += time.thread_time() - began
        return tokens


class Worker:
    __module__ = "vllm.v1.worker.gpu_worker"
    rank, device = 0, torch.device("cuda:0")

    def __init__(self, layers):
        self.model_runner = Runner(layers)

    def compile_or_warm_up_model(self):
        pass


def scheduled(step, requests, turnover):
    first = step // turnover
    ids = [f"chatcmpl-{number:032x}" for number in range(first, first + requests)]
    options = SimpleNamespace(top_p=0.8, top_k=20, repetition_penalty=1.05)
    new = [SimpleNamespace(req_id=ids[-1], prompt_token_ids=[0] * 300, sampling_params=options)] * (not step % turnover)
    tokens = dict.fromkeys(ids, 1) | {request.req_id: 300 for request in new}
    return SimpleNamespace(
        scheduled_new_reqs=new,
        scheduled_cached_reqs=SimpleNamespace(req_ids=ids, num_output_tokens=[1] * requests),
        num_scheduled_tokens=tokens,
        total_num_scheduled_tokens=sum(tokens.values()),
        scheduled_spec_decode_tokens={},
        scheduled_encoder_inputs={},
        finished_req_ids={f"chatcmpl-{first - 1:032x}"} if new else set(),
    )


def microseconds_outside(runner, output):
    """As in vLLM, the worker spins until its turn and unpickles its batch. The two workers take turns."""
    turn = 1 / STEPS_A_SECOND / 2
    due = (time.monotonic() // turn + 1) * turn
    while time.monotonic() < due:
        pass
    output = pickle.loads(pickle.dumps(output))
    runner.own_seconds, began = 0.0, time.thread_time()
    runner.execute_model(output)
    runner.sample_tokens(None)
    return (time.thread_time() - began - runner.own_seconds) * 1e6


def microseconds_back_to_back(runner, outputs):
    runner.own_seconds, began = 0.0, time.thread_time()
    for output in outputs:
        runner.execute_model(output)
        runner.sample_tokens(None)
    return (time.thread_time() - began - runner.own_seconds) * 1e6 / len(outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--answer-tokens", type=int, default=80, help="shorter answers mean more steps with a prompt")
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--flushes", type=int, default=40)
    options = parser.parse_args()
    # A request is replaced in one step of this many.
    turnover = max(1, options.answer_tokens // options.requests)
    plain, probed, name = Worker(options.layers), Worker(options.layers), f"oomwatch-benchmark-{os.getpid()}"
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{name}")
    listener.listen()
    os.environ[ANY_VERSION_VARIABLE] = "1"
    reporter = Reporter(f"@{name}")
    # The sender's work is done below, where it can be timed.
    reporter.start = lambda: None
    Hooks(probed, reporter)
    probed.compile_or_warm_up_model()
    reporter.flush()
    connection = listener.accept()[0]

    connection.settimeout(10)
    added, sending, counted = [], [], 0
    for flush in range(options.flushes):
        outputs = [scheduled(flush * STEPS_A_FLUSH + step, options.requests, turnover) for step in range(STEPS_A_FLUSH)]
        runners = probed.model_runner, plain.model_runner
        pairs = [[microseconds_outside(runner, output) for runner in runners] for output in outputs]
        added.append(statistics.mean(with_probe - without for with_probe, without in pairs))
        began = time.thread_time()
        reporter.flush()
        sending.append((time.thread_time() - began) * 1e6 / STEPS_A_FLUSH)
        while (message := json.loads(connection.recv(2**17)))["kind"] != "steps":
            assert message["kind"] == "start", message
        counted += message["count"]
    assert counted >= (options.flushes - 1) * STEPS_A_FLUSH, "the probe missed steps"

    # Medians of the flushes' means: every kind of step counts, and a pause of the machine doesn't.
    hooks, sender = statistics.median(added), statistics.median(sending)
    probed.model_runner.layers = plain.model_runner.layers = 0
    rounds = [[microseconds_back_to_back(runner, outputs) for runner in runners] for _ in range(200)]
    warm = statistics.median(with_probe - without for with_probe, without in rounds)
    simulated = " (simulated)" if "GPUSIM_LEDGER" in os.environ else ""
    print(f"{torch.cuda.get_device_name()}{simulated}, PyTorch {torch.__version__}, {options.requests} requests")
    print(f"{hooks + sender:.0f} µs a step: {hooks:.0f} in the hooks, {sender:.0f} in the sender")
    print(f"{warm:.0f} µs in the hooks when empty steps follow each other at once, so that the caches stay warm")
    return options.requests <= 16 and hooks + sender > LIMIT_MICROSECONDS


if __name__ == "__main__":
    sys.exit(main())
