"""A real vLLM's throughput under `oomwatch run` and without it, in alternating runs. Run `make install-vllm` first.

The simulated GPU is fast and vLLM runs without graphs, so the CPU sets the pace, and any cost of watching shows.

python -m benchmarks.vllm_throughput [--pairs 4] [--probe]
"""

import argparse
import os
import statistics
import tempfile
import time

from oomwatch.engine.cards import CARDS
from tests.support import real_vllm
from tests.support.daemon import OOMWATCH
from tests.support.install_vllm import NEWEST

MODEL = "Qwen/Qwen2.5-7B-Instruct"
REQUESTS, OUTPUT_TOKENS, ROUNDS = 8, 200, 3


def tokens_per_second(mode):
    with tempfile.TemporaryDirectory() as folder, real_vllm.machine(NEWEST, CARDS["H100"]) as environment:
        wrapper = [*OOMWATCH, *mode.split(), "--listen", "127.0.0.1:0", "--data-dir", folder, "--"] * (mode != "alone")
        with real_vllm.serve(environment, os.devnull, MODEL, "--enforce-eager", wrapper=wrapper) as server:
            server.wait_started()
            server.complete(32, 10, REQUESTS)
            began = time.monotonic()
            for _ in range(ROUNDS):
                assert all(server.complete(32, OUTPUT_TOKENS, REQUESTS))
            return ROUNDS * REQUESTS * OUTPUT_TOKENS / (time.monotonic() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--probe", action="store_true", help="compare `run --probe` with `run`")
    options = parser.parse_args()
    names = ["run", "run --probe"] if options.probe else ["alone", "run"]
    rates = {name: [] for name in names}
    for pair in range(options.pairs):
        for name in names if pair % 2 else reversed(names):
            rates[name].append(tokens_per_second(name))
    for name in names:
        runs = ", ".join(f"{rate:.1f}" for rate in rates[name])
        print(f"{name}: mean {statistics.mean(rates[name]):.1f} tokens/s ({runs})")
    print(f"{names[1]} against {names[0]}: {statistics.mean(rates[names[1]]) / statistics.mean(rates[names[0]]):.3f}")


if __name__ == "__main__":
    main()
