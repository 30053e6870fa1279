"""Every answer on a fixed set of inputs, as files: `python -m benchmarks.snapshot OUT [DATA]`.

Run it before and after a change, and compare the two folders with `diff -r`. It replays the project's recordings.
DATA adds its logs (*.log, *.log.xz), its recordings, and a grid of plans for each model config (*configs/*.json).
"""

import argparse
import contextlib
import io
import itertools
import json
import lzma
import os
import shutil
import sys
import tempfile
from pathlib import Path

from oomwatch.cli import main as oomwatch
from oomwatch.engine.model_config import read_shape
from oomwatch.records.codec import to_json
from oomwatch.sources.recording import read_recording
from tests.support.analysis import Records

ROOT = Path(__file__).resolve().parents[1]
CARDS = ("T4", "L4", "H100")
VERSIONS = ("0.6.3", "0.10.2", "0.19.0", "0.24.0", "0.35.0")
OPTIONS = (
    ((), ()),
    ((), ("--gpu-memory-utilization", "0.99", "--max-model-len", "8192", "-tp", "2")),
    (("--context", "8192", "--concurrency", "16"), ("--quantization", "fp8")),
)
# Past the head of a log, only the lines that the pre-filter picks are read.
ORDINARY_LINES = b"an ordinary line\n" * 2000


def answer(*arguments):
    """The command's exit status and all that it printed."""
    output = io.TextIOWrapper(io.BytesIO(), write_through=True)
    sys.argv = ["oomwatch", *map(str, arguments)]
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            oomwatch()
        except SystemExit as exit:
            return f"{sys.argv}: {exit.code}\n{output.buffer.getvalue().decode()}"


def replayed(recording):
    with lzma.open(recording, "rt") as file:
        lines = file.readlines()
    config = json.loads(lines[0]).get("config")
    records = Records(shape=config and read_shape(config)).observe(*read_recording(lines, 0.3))
    records.advance_to(records.now + 3)
    peaks = [records.peaks(memory) for memory in ("gpu", "kv", "host")]
    return json.dumps(to_json([records.incidents, records.spans, peaks, records.snapshot()]), indent=1)


def explained(log):
    text = lzma.decompress(log.read_bytes()) if log.suffix == ".xz" else log.read_bytes()
    Path("whole.log").write_bytes(text)
    Path("late.log").write_bytes(ORDINARY_LINES + text)
    return "".join(
        (
            answer("explain", "whole.log"),
            answer("explain", "whole.log", "--format", "json"),
            answer("explain", "late.log", "--format", "json"),
            answer("plan", "--from", "whole.log", "--format", "json", "--", "--max-num-seqs", "64"),
        )
    )


def planned(config):
    Path("model").mkdir(exist_ok=True)
    shutil.copy(config, "model/config.json")
    return "".join(
        answer("plan", "--gpu-memory", card, "--vllm-version", version, *goal, "--", "vllm", "serve", "./model", *flags)
        for card, version, (goal, flags) in itertools.product(CARDS, VERSIONS, OPTIONS)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda path: Path(path).resolve())
    parser.add_argument("data", type=lambda path: Path(path).resolve(), nargs="?")
    args = parser.parse_args()
    inputs = [(replayed, ROOT / folder, "**/*.jsonl.xz") for folder in ("tests", "oomwatch")]
    if args.data:
        patterns = {"**/*.jsonl.xz": replayed, "**/*.log*": explained, "**/*configs/*.json": planned}
        inputs += [(answer_to, args.data, pattern) for pattern, answer_to in patterns.items()]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for answer_to, folder, pattern in inputs:
            for path in sorted(folder.glob(pattern)):
                saved = args.out / folder.name / f"{path.relative_to(folder)}.txt"
                saved.parent.mkdir(parents=True, exist_ok=True)
                saved.write_text(answer_to(path))


if __name__ == "__main__":
    main()
