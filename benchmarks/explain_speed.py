"""Speed and memory of `oomwatch explain` on large simulated logs, and the daemon's rate on floods.

Each log is explained at a tenth of the size and at full size: a ratio near 1 means that time is linear.
Speed is per second of CPU, start-up excluded. Run it from the repository's root: python -m benchmarks.explain_speed
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from oomwatch.logs.parser import LogParser
from tests.support import logs
from tests.support.envelopes import ENVELOPES

MIN_MEGABYTES_PER_SECOND, MAX_RESIDENT_MIB, MIN_LINES_PER_SECOND = 50, 150, 50_000
WORDS = "the of memory error model please write a short story about killed ships and their loading docks".split()  # noqa: SIM905
RANDOM = random.Random(0)


def access(second: int) -> str:
    return logs.ACCESS.replace("41000", str(RANDOM.randrange(30000, 60000)))


def request(second: int) -> str:
    name, prompt = f"chatcmpl-{RANDOM.getrandbits(128):032x}", " ".join(RANDOM.choices(WORDS, k=80))
    received = f"Received request {name}: prompt: '{prompt}', params: SamplingParams(n=1, max_tokens=256), lora: None."
    return logs.logged(f"{received}\nAdded request {name}.", second, logs.API) + access(second)


def busy_server(second: int) -> str:
    return logs.stats(second, RANDOM.randrange(80)) + "".join(access(second) for _ in range(40))


ORDINARY: dict[str, Callable[[int], str]] = {
    "stats and access lines": busy_server,
    "stats lines only": lambda second: logs.stats(second, RANDOM.randrange(80)),
    "requests with prompts": request,
}
FLOODS = {
    **ORDINARY,
    "a full pool's stats lines": lambda second: logs.stats(second, 99, 20),
    "tracebacks of requests": logs.request_error,
    "tracebacks of ranks": lambda second: logs.rank_crash(second % 8, 0),
}


def filler(piece: Callable[[int], str], size: int) -> str:
    pieces: list[str] = []
    while size > 0:
        pieces.append(piece(50 + len(pieces) * 10))
        size -= len(pieces[-1])
    return "".join(pieces)


def blocks(piece: Callable[[int], str], size: int, envelope: str | None = None) -> Iterator[bytes]:
    """A start, the same two megabytes again and again, and a crash."""
    enclose = ENVELOPES[envelope] if envelope else str
    start, middle, end = (enclose(text).encode() for text in (logs.serving(), filler(piece, 2**21), logs.crash(80_000)))
    parts = [start, *[middle] * (size // len(middle)), end]
    return iter(parts[::-1] if envelope == "newest first" else parts)


def one_line(size: int) -> Iterator[bytes]:
    return iter([logs.serving().encode(), *[b"x" * 2**20] * (size // 2**20), b"\n", logs.crash().encode()])


def explain(path: Path, parts: Iterator[bytes], way: str) -> tuple[int, float, float]:
    """The log's bytes, CPU seconds and peak MiB. Fails unless the crash at the log's end was found."""
    with gzip.open(path, "wb", compresslevel=1) if way == "gzip" else path.open("wb") as file:
        size = sum(map(file.write, parts))
    command = [sys.executable, "-m", "oomwatch", "explain", "-" if way == "stdin" else str(path), "--format", "json"]
    with subprocess.Popen(["cat", path if way == "stdin" else os.devnull], stdout=subprocess.PIPE) as feeder:
        process = subprocess.Popen(command, stdin=feeder.stdout, stdout=subprocess.PIPE)
        assert process.stdout
        incidents = json.load(process.stdout)["incidents"]
        usage = os.wait4(process.pid, 0)[2]
    assert [incident["cause"] for incident in incidents] == ["prefill_activations"], incidents
    return size, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def flood_rate(piece: Callable[[int], str]) -> float:
    """Lines a second of CPU, in the chunks that a followed file gives."""
    parser, data = LogParser(), filler(piece, 5_000_000).encode()
    parser.feed(logs.serving().encode())
    began = time.process_time()
    for start in range(0, len(data), 2**16):
        parser.feed(data[start : start + 2**16], 1.0)
    return data.count(b"\n") / (time.process_time() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * 10**6
    cases: list[tuple[str, Callable[[int], Iterator[bytes]], str]] = [
        *((name, lambda size, piece=piece: blocks(piece, size), "file") for name, piece in ORDINARY.items()),
        ("the first, from stdin", lambda size: blocks(busy_server, size), "stdin"),
        ("the first, gzipped", lambda size: blocks(busy_server, size), "gzip"),
        ("the first, in Docker's JSON", lambda size: blocks(busy_server, size, "docker"), "file"),
        ("the first, newest first, stdin", lambda size: blocks(busy_server, size, "newest first"), "stdin"),
        ("one line", one_line, "file"),
    ]
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vllm.log")
        start_up = explain(path, blocks(busy_server, 0), "file")[1]
        print(f"{'explain':<34}{'MB':>6}{'MB/s':>7}{'peak MiB':>10}{'time per MB, full/tenth':>25}")
        for name, make, way in cases:
            small, small_seconds, _ = explain(path, make(size // 10), way)
            full, seconds, resident = explain(path, make(size), way)
            speed = full / 1e6 / max(0.01, seconds - start_up)
            ratio = small / 1e6 / max(0.01, small_seconds - start_up) / speed
            holds &= speed >= MIN_MEGABYTES_PER_SECOND and resident < MAX_RESIDENT_MIB
            print(f"{name:<34}{full / 1e6:>6.0f}{speed:>7.0f}{resident:>10.0f}{ratio:>25.2f}", flush=True)
    print(f"\n{'daemon':<34}{'lines/s':>10}")
    for name, piece in FLOODS.items():
        rate = flood_rate(piece)
        holds &= rate >= MIN_LINES_PER_SECOND
        print(f"{name:<34}{rate:>10,.0f}", flush=True)
    print("holds" if holds else "falls short")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
