"""A real vLLM's throughput under `oomwatch run` and without it, in alternating runs. Run `make install-vllm` first.

The simulated GPU is fast and vLLM runs without graphs, so the CPU sets the pace, and any cost of watching shows.

python -m benchmarks.vllm_throughput [--pairs 4]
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


def tokens_per_second(watched):
    with tempfile.TemporaryDirectory() as folder, real_vllm.machine(NEWEST, CARDS["H100"]) as environment:
        wrapper = [*OOMWATCH, "run", "--listen", "127.0.0.1:0", "--data-dir", folder, "--"] if watched else []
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
    rates = {False: [], True: []}
    for pair in range(parser.parse_args().pairs):
        for watched in (False, True) if pair % 2 else (True, False):
            rates[watched].append(tokens_per_second(watched))
    for watched, name in ((False, "alone"), (True, "under run")):
        runs = ", ".join(f"{rate:.1f}" for rate in rates[watched])
        print(f"{name}: mean {statistics.mean(rates[watched]):.1f} tokens/s ({runs})")
    print(f"under run against alone: {statistics.mean(rates[True]) / statistics.mean(rates[False]):.2f}")


if __name__ == "__main__":
    main()
