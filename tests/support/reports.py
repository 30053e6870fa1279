"""Constructed records for testing what renders them. None of the figures is a measurement."""

import dataclasses
import itertools

from oomwatch.records.failure import Evidence, FailedStep
from oomwatch.records.incident import Avoid, Change, Event, Fix, Forecast, Gap, Impact, Incident, Repeat
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.machine import GpuProcess, GpuState, HostState, Workload
from oomwatch.records.observation import SourceState
from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.records.snapshot import GpuStatus, ProbeStatus, Snapshot
from oomwatch.records.step import AllocatorState, Request, Step
from oomwatch.records.timeline import GpuSample, IncidentMark, Peak, PhaseSpan, Sample, Timeline, Trace
from oomwatch.records.units import GIB, MIB

START = 1_780_000_000  # 2026-05-28 20:26:40 UTC
TOTAL, WEIGHTS, POOL = 24 * GIB, 14 * GIB, 7 * GIB
COMMAND = "vllm serve acme/chat-7b --gpu-memory-utilization 0.9 --max-num-batched-tokens 8192"
HOSTILE = (
    '</script></pre></svg><img src=x onerror="alert(1)">\x1b[2J\x07\x9b\u202e\r\n# `a` ``` | '
    "[click](https://evil.example) ![i](//evil.example/i) www.evil.example @someone {{7*7}} &lt; \\ \ud800"
)


def ledger(**overrides):
    parts = {
        "weights_bytes": WEIGHTS,
        "kv_pool_bytes": POOL,
        "cuda_graph_bytes": 512 * MIB,
        "context_bytes": 448 * MIB,
        "activation_bytes": GIB,
        "other_processes_bytes": 768 * MIB,
        "unattributed_bytes": 192 * MIB,
        "headroom_bytes": 128 * MIB,
    }
    basis = dict.fromkeys(parts, "measured") | {"context_bytes": "estimated"}
    unknown = {"non_torch_bytes": "vLLM prints it only at DEBUG level"}
    return Ledger(
        **{"gpu": 0, "total_bytes": TOTAL, "kv_tokens": 131072, "basis": basis, "unknown": unknown} | parts | overrides
    )


def launch():
    flags = {"--gpu-memory-utilization": "0.95", "--max-num-batched-tokens": "8192"}
    resolved = {"--max-model-len": "32768", "--dtype": "bfloat16"}
    return Launch("0.19.0", "V1", "cuda", "acme/chat-7b", flags=flags, flags_complete=True, resolved=resolved)


def gpu_state(gpu=0):
    processes = [GpuProcess(412, "vllm", "VLLM::EngineCore", 23 * GIB), GpuProcess(77, "other", "Xorg", 768 * MIB)]
    return GpuState(gpu, f"GPU-{gpu}", "Test GPU", TOTAL, TOTAL - 128 * MIB, processes=processes)


def incident(**overrides):
    lower = Change("--gpu-memory-utilization", 0.95, 0.9, "down")
    smaller = [
        Change("--max-num-batched-tokens", 8192, 2048, "down"),
        Change("--kv-cache-memory-bytes", None, POOL, "set"),
    ]
    record = Incident(
        id="a1b2c3d4",
        cause="prefill_activations",
        phase="prefill",
        confidence="high",
        title="Out of GPU memory during prefill, GPU 0",
        summary="A step of 8,192 prompt tokens needed 592 MiB; 128 MiB were free. The KV pool had taken 7 of 24 GiB.",
        time=START + 200,
        end=START + 200,
        fingerprint="f1",
        evidence=[
            Evidence("vllm.log", 41, "INFO 05-28 20:27:20 Available KV cache memory: 7.00 GiB"),
            Evidence("vllm.log", 1207, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 592.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 128.00 MiB is free."),
        ],
        ledger=ledger(),
        fixes=[
            Fix([lower], "Frees 1.2 GiB for the step.", "The pool keeps 108,000 of 131,072 tokens.", COMMAND),
            Fix(smaller, "Smaller steps need a quarter of the room.", "Long prompts start later.", "vllm serve acme/chat-7b --max-num-batched-tokens 2048"),
        ],
        avoid=[Avoid("--kv-cache-dtype fp8", "The pool keeps its size, so it frees nothing.")],
        not_observed=[Gap("The batch of each step", "Add --enable-logging-iteration-details")],
        impact=Impact(running=4, waiting=2, preemptions=0, down_seconds=74),
        events=[Event("Weights loaded", stamp="05-28 20:27:00"), Event("Serving", START + 50), Event("The engine died", START + 200)],
        repeat=Repeat(3, START - 3600, [Change("--gpu-memory-utilization", 0.9, 0.95, "up")]),
        launch=launch(),
        gpus=[gpu_state()],
        host=HostState(tree_bytes=5 * GIB, cgroup_used_bytes=6 * GIB, cgroup_limit_bytes=16 * GIB),
    )  # fmt: skip
    return dataclasses.replace(record, **overrides)


def mark(record):
    what = (record.cause, record.phase, record.fatal, record.title, record.launch.model, record.launch.version)
    return IncidentMark(record.id, record.time, record.end, *what)


def timeline(gpus=1, step=1, gap=range(0)):
    """220 steps in the life of a server that dies at the 200th. Steps in `gap` weren't recorded."""
    script = [(0, "load"), (50, "idle"), (70, "prefill"), (74, "decode"), (120, "prefill"), (126, "decode")]
    script += [(150, "kv_growth"), (180, "decode"), (196, "prefill"), (200, "down"), (220, None)]
    phases, samples = [], []
    for (first, phase), (last, _) in itertools.pairwise(script):
        kept = [index for index in range(first, last) if index not in gap]
        for part in ([index for index in kept if index < gap.start], [index for index in kept if index >= gap.start]):
            if part:
                phases.append(PhaseSpan(START + part[0] * step, START + (part[-1] + 1) * step, phase))
        samples += [_sample(index, START + index * step, phase, gpus) for index in kept]
    peaks = [Peak(START + 155 * step, "kv", "kv_growth", "high", kv_usage=0.98)]
    traces = []
    if gpus:
        for index, rise in ((71, 512), (122, 384), (198, 512)):
            peaks.append(Peak(START + index * step, "gpu", "prefill", "high", 0, "GPU-0", _used(index), rise * MIB))
        died = START + 200 * step
        rises = [(-6, 197), (-2, 198), (0.4, 200)]
        traces.append(Trace(0, "GPU-0", [(died + offset, _used(index)) for offset, index in rises]))
    marks = [mark(incident(time=START + 200 * step, end=START + 200 * step))]
    return Timeline(
        START, START + 220 * step, step, samples, phases, sorted(peaks, key=lambda peak: peak.time), traces, marks
    )


def report(**overrides):
    record = incident(**overrides)
    return PostMortem(record, dataclasses.replace(timeline(), provenance=record.provenance))


def probed_report(id="cmpl-order-17-0"):
    """`report` as the probe would see it on a busy server. The request `id` is in the fatal step and in a burst."""
    requests = [
        Request(id, 3000, 2048, True, prompt_logprobs=1),
        Request("chatcmpl-photo", 900, 900, True, media_items=2),
        Request("chatcmpl-talk", 40, 1, False, frequency_penalty=0.5, top_p=0.9),
    ]
    record = report(
        requests=requests,
        step=FailedStep(2, 2948, 14, 14),
        rank=1,
        allocator=AllocatorState(21 * GIB, 900 * MIB, 20 * MIB, 512 * MIB),
        replay="oomwatch rehearse --replay a1b2c3d4 -- vllm serve acme/chat-7b --gpu-memory-utilization 0.95",
    )
    bursts = {
        (100, "prefill"): Step(START + 100.2, 0, "prefill", 1000, 15, 1460 * MIB, [Request(id, 1000, 1000, True, prompt_logprobs=1)], work="logprobs"),
        (140, "decode"): Step(START + 140.5, 0, "decode", 0, 300, 1200 * MIB, requests[2:]),
    }  # fmt: skip
    for index, sample in enumerate(record.timeline.samples):
        if sample.phase in ("prefill", "decode") and index >= 80:
            sample.prefill_share, sample.prefill_seconds, sample.decode_seconds = 0.9, 0.4, 0.6
            for phase, tokens, mib in (("prefill", 400, 40 + index % 7 * 10), ("decode", 0, 20)):
                usual = Step(sample.time + 0.5, 0, phase, tokens, 16, mib * MIB, [Request(f"cmpl-{index}", 400)])
                record.timeline.steps.append(bursts.get((index, phase), usual))
    return record


def probed_snapshot(id="cmpl-order-17-0"):
    largest = sorted(probed_report(id).timeline.steps, key=lambda step: step.working_bytes)[-2:]
    record = snapshot(phase="prefill", prefill_share=0.9, probe=ProbeStatus(5000, 3, 42, 58, largest))
    record.gpus[0].working_bytes, record.gpus[0].resident_bytes = (
        {"decode": 1200 * MIB, "prefill": 1460 * MIB},
        21 * GIB,
    )
    record.sources.append(SourceState("probe", "up"))
    return record


def healthy():
    small = Ledger(0, None, TOTAL, 5 * GIB, 16 * GIB, activation_bytes=GIB, headroom_bytes=2 * GIB, kv_tokens=400000)
    return Explanation(ledger=small, launch=launch(), served=True)


def snapshot(gpus=1, **overrides):
    rises = {"load": 22 * GIB, "prefill": 896 * MIB, "decode": 64 * MIB}
    record = Snapshot(
        time=START + 220,
        phase="decode",
        launch=launch(),
        ledger=ledger() if gpus else Ledger(),
        gpus=[GpuStatus(gpu_state(gpu), TOTAL - 128 * MIB, (128 + gpu) * MIB, rises) for gpu in range(gpus)],
        workload=Workload(4, 2, 0.62, 3),
        host=HostState(tree_bytes=5 * GIB, cgroup_used_bytes=6 * GIB, cgroup_limit_bytes=16 * GIB),
        warnings=[Forecast("low_headroom", "Only 128 MiB were left at the worst peak", "Lower --gpu-memory-utilization to 0.9")],
        sources=[SourceState("nvml", "up"), SourceState("log", "off", "No log is followed", "Pass --log FILE")],
        last_incident=mark(incident()),
    )  # fmt: skip
    return dataclasses.replace(record, **overrides)


def poisoned(value, text=HOSTILE, hint=None):
    """A copy of a record in which every free text, map keys included, ends with `text`."""
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value)(**{field.name: poisoned(getattr(value, field.name), text, field.type) for field in fields})
    if isinstance(value, list):
        return [poisoned(item, text) for item in value]
    if isinstance(value, dict) and hint == dict[str, str]:
        return {key: item + text for key, item in value.items()} | {text: text}
    if isinstance(value, str) and "Literal" not in str(hint):
        return value + text
    return value


def _used(index):
    own = 448 * MIB + min(index, 20) * WEIGHTS // 20 + (index >= 40) * POOL + (index >= 45) * 320 * MIB
    own += sum(rise * MIB for first, rise in ((71, 512), (122, 384), (198, 512)) if index >= first)
    return 768 * MIB + (own if index < 200 else 0)


def _sample(index, time, phase, gpus):
    serving = 50 <= index < 200
    usage = 0.98 if phase == "kv_growth" else max(0, index - 70) / 90 if index < 150 else 0.6
    return Sample(
        time,
        phase,
        kv_usage=usage if serving else None,
        running=(0 if phase == "idle" else 2 + index // 40) if serving else None,
        waiting=(5 if phase == "kv_growth" else 0) if serving else None,
        host_bytes=min(index + 5, 25) * GIB // 5 if index < 200 else None,
        host_limit_bytes=16 * GIB,
        weights_bytes=WEIGHTS if 20 <= index < 200 else None,
        kv_pool_bytes=POOL if 40 <= index < 200 else None,
        gpus=[
            GpuSample(gpu, f"GPU-{gpu}", used, used, TOTAL, 768 * MIB)
            for gpu in range(gpus)
            for used in [_used(index) - gpu * 64 * MIB]
        ],
    )
