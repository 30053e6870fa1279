"""The simulated H100 against real ones: `python -m benchmarks.gpusim_fidelity DATA [PART_OF_A_LOG_NAME..]`.

DATA holds h100/runs.csv and h100/logs from llm-d-planner's measurements, and the models' configs in model-configs or
starts/configs. Each run whose config is there is started again with its own flags, on the same vLLM.
"""

import argparse
import contextlib
import csv
import json
import lzma
import re
import sys
import tempfile
from pathlib import Path

from oomwatch.engine.cards import CARDS
from oomwatch.records.units import GIB
from tests.support import real_vllm
from tests.support.daemon import eventually
from tests.support.dummy_models import write_tokenizer
from tests.support.model_configs import LLAMA4_SCOUT, write_model

VERSION, CARD = "0.19.0", CARDS["H100"]
ONE_GPU_GIB, PARALLEL_GIB = 0.1, 0.5
# The H100's overheads in engine/cards.py were fitted to these runs: NCCL's to the last two, the others to the first.
FITTED = (
    "qwen-qwen2-5-7b-instruct--h100-80gb--tp1pp1dp1--8192.log",
    "qwen-qwen2-5-7b-instruct--h100-80gb--tp2pp1dp1--8192.log",
    "meta-llama-llama-3-1-8b---h100-80gb--tp1pp2dp1--8192.log",
)
# What a multimodal model's processor needs beside its config: special tokens by id, and its files' settings.
PROCESSORS = {
    "gemma3": (
        {107: "\n", 108: "\n\n", 109: "\n\n\n", 110: "\n\n\n\n"}
        | {255999: "<start_of_image>", 256000: "<end_of_image>", 262144: "<image_soft_token>"},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    ),
    "llama4": (
        {200080: "<|image_start|>", 200081: "<|image_end|>", 200090: "<|image|>", 200092: "<|patch|>"}
        | {200084: "<|tile_x_separator|>", 200085: "<|tile_y_separator|>"},
        {},
        {"image_processor_type": "Llama4ImageProcessorFast", "max_patches": 16, "size": {"height": 336, "width": 336}},
    ),
}
# The copy of Llama 4 Scout's config lacks this section, and the defaults are another model's.
SCOUT_VISION = {**LLAMA4_SCOUT["vision_config"], "image_size": 336, "vision_output_dim": 4096}


def find_config(data, model):
    name = model.partition("/")[2].removesuffix("-Chat")
    return next(iter([*data.glob(f"model-configs/*--{name}.json"), *data.glob(f"starts/configs/{name}.json")]), None)


def prepare_model(folder, config_file):
    config = json.loads(config_file.read_text())
    if config["model_type"] == "llama4":
        config.setdefault("vision_config", SCOUT_VISION)
    write_model(folder, config)
    special, named, processor = PROCESSORS.get(config["model_type"], ({}, {}, None))
    size = config.get("text_config", config).get("vocab_size") or max(special) + 1
    write_tokenizer(folder, min(size, max(special, default=size) + 1), special, extra_special_tokens=named)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def flags_of(run):
    flags = ["--no-enable-prefix-caching", "--dtype", run["dtype"].removeprefix("torch.")]
    for column in ("max_model_len", "gpu_memory_utilization", "kv_cache_dtype"):
        flags += [f"--{column.replace('_', '-')}", run[column]]
    # Other methods come from the model's config.
    flags += ["--quantization", "fp8"] if run["quantization"] == "fp8" else []
    return (*flags, "-tp", run["tp"], "-pp", run["pp"], "-dp", run["dp"])


def neighbours_of(run, real_log):
    """Return the GiB that other processes held, by GPU, where the real start was refused for that."""
    refusals = re.findall(r"Free memory on device cuda:(\d+) \(([\d.]+)/", real_log)
    return {int(gpu): float(run["init_free_memory_gib"]) - float(free) for gpu, free in refusals}


def outcome(run, log):
    """Return "started", or the first error without its figures."""
    if log.count("init engine (profile") >= int(run["dp"]):
        return "started"
    error = re.search(r"[a-z]Error: (.{1,60})", log)
    return re.sub(r"[\d.]+", "N", error[1])[:26].strip() if error else "no error"


def pool_gib(log):
    return min(map(float, re.findall(r"Available KV cache memory: ([\d.]+) GiB", log)), default=None)


def simulated_log(run, neighbours, folder):
    log = folder / run["log_file"]
    # The data-parallel run had one GPU, like every run with one GPU to a replica.
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(real_vllm.machine(VERSION, CARD, int(run["tp"]) * int(run["pp"])))
        for gpu, gib in neighbours.items():
            take = stack.enter_context(real_vllm.neighbour(environment))
            assert take(gib * GIB - CARD.overheads.context, gpu)
        server = stack.enter_context(real_vllm.serve(environment, log, run["model"], *flags_of(run), cwd=folder))

        def ended():
            return server.process.poll() is not None or outcome(run, log.read_text(errors="replace")) == "started"

        eventually(ended, "the engine to start", 2 * real_vllm.START_SECONDS)
    return log.read_text(errors="replace")


def compare(run, real, simulated):
    """Print the run's row, and return whether it holds."""
    outcomes, pools = (outcome(run, simulated), outcome(run, real)), (pool_gib(simulated), pool_gib(real))
    limit = PARALLEL_GIB if int(run["tp"]) > 1 else ONE_GPU_GIB
    # A real run that failed early has no pool to compare.
    close = pools[1] is None or round(abs((pools[0] or 0) - pools[1]), 2) <= limit
    holds = close and outcomes[0] == outcomes[1]
    cells = [run["log_file"] + " (fitted)" * (run["log_file"] in FITTED), *outcomes, *pools]
    print(*cells, "holds" if holds else "FALLS SHORT", sep=" | ", flush=True)
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--keep", type=Path, help="a folder for the models and the simulated logs")
    args = parser.parse_args()
    with open(args.data / "h100/runs.csv") as table:
        runs = [run for run in csv.DictReader(table) if any(name in run["log_file"] for name in args.names)]
    print("run | simulated outcome | real outcome | simulated pool, GiB | real pool, GiB")
    logs, results = {}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        for run in runs:
            if not (config := run["model"] and find_config(args.data, run["model"])):
                continue
            real = lzma.decompress((args.data / f"h100/logs/{run['log_file']}.xz").read_bytes()).decode()
            neighbours = neighbours_of(run, real)
            # The table has 1 for the only data-parallel run.
            run["dp"] = max(re.findall(r"'data_parallel_size': (\d+)", real), default=run["dp"])
            # Several runs repeat one command.
            if (key := (run["model"], flags_of(run), *neighbours.items())) not in logs:
                prepare_model(folder / run["model"], config)
                try:
                    logs[key] = simulated_log(run, neighbours, folder)
                except RuntimeError as fault:
                    logs[key] = f"SimulationError: {fault}"
                    print(fault, file=sys.stderr)
            results.append(compare(run, real, logs[key]))
    print(f"{sum(results)} of {len(results)} runs hold")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
