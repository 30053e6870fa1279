"""The time of a 7B model's whole rehearsal, divided by that of its start alone. Run `make install-vllm` first.

Both are on the simulated GPU, with empty compile caches. Flags after -- go to vLLM.

python -m benchmarks.rehearsal_time [--vllm 0.35.0] [--card RTX-4090] [-- --enforce-eager]
"""

import argparse
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

from oomwatch.engine.cards import CARDS
from tests.support import real_vllm
from tests.support.install_vllm import NEWEST
from tests.support.real_rehearsal import rehearse

MODEL = "Qwen/Qwen2.5-7B-Instruct"
LIMIT = 3


def start_seconds(version, card, flags):
    with real_vllm.machine(version, CARDS[card]) as environment:
        began = time.monotonic()
        with real_vllm.serve(environment, os.devnull, MODEL, *flags) as server:
            assert server.wait_started()
            return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vllm", default=NEWEST)
    parser.add_argument("--card", choices=CARDS, default="RTX-4090")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    command = shlex.join(["vllm", "serve", MODEL, *options.flags])
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        _, result = rehearse(Path(folder), f"--gpu-memory {options.card}", command, options.vllm)
        whole = time.monotonic() - began
    # Second, so that what the first run left in any cache counts against the rehearsal.
    alone = start_seconds(options.vllm, options.card, options.flags)
    print(result["summary"], {load["name"]: round(load["seconds"] or 0) for load in result["loads"]})
    print(f"rehearsal {whole:.0f} s, start alone {alone:.0f} s: {whole / alone:.2f} (limit {LIMIT})")
    return whole > LIMIT * alone or not result["survived"]


if __name__ == "__main__":
    sys.exit(main())
