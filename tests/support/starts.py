"""Constructed start-up logs with chosen figures, in the wording of each version."""

from oomwatch.logs.parser import LogParser
from oomwatch.tracking.explanation import explain_runs


def start_log(
    version="0.19.0",
    day="03-04",
    minute=0,
    model="example/model",
    weights=14.25,
    pool=6.0,
    graphs=0.5,
    graph_estimate=None,
    profile=None,
    total=24.0,
    context=0.5,
    share=0.9,
    compiled=False,
    serves=True,
    stops=True,
    **flags,
):
    """`profile` is the activations and the memory outside PyTorch. Only with it does the log give the GPU's size."""
    arguments = "".join(f", {name!r}: {value!r}" for name, value in flags.items())
    texts = [
        f"vLLM API server version {version}",
        f"non-default args: {{'model_tag': {model!r}{arguments}}}",
        f"Initializing a V1 LLM engine (v{version}) with config: model={model!r}, max_seq_len=8192, device_config=cuda",
        f"Model loading took {weights} GiB and 9.1 seconds",
    ]
    texts += ["Compiling a graph for compile range (1, 8192) takes 10.20 s"] * compiled
    texts += [f"Estimated CUDA graph memory: {graph_estimate} GiB total"] * bool(graph_estimate)
    texts.append(f"Available KV cache memory: {pool} GiB")
    if serves:
        texts += [f"GPU KV cache size: {round(pool * 10_000):,} tokens"]
        texts += [f"Graph capturing finished in 9 secs, took {graphs} GiB"]
    if serves and profile:
        share = flags.get("gpu_memory_utilization", share)
        texts.append(
            f"Free memory on device ({total - context}/{total} GiB) on startup. Desired GPU memory utilization is "
            f"({share}, {share * total:.2f} GiB). Actual usage is {weights} GiB for weight, {profile[0]} GiB for peak "
            f"activation, {profile[1]} GiB for non-torch memory, and {graphs} GiB for CUDAGraph memory."
        )
    if serves:
        texts.append("Starting vLLM server on http://0.0.0.0:8000")
    else:
        texts.append("ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`.")
    clock = f"{day} {10 + minute // 60}:{minute % 60:02}"
    levels = ["INFO"] * (len(texts) - 1) + ["INFO" if serves else "ERROR"]
    log = "".join(
        f"(EngineCore pid=11) {level} {clock}:{second:02} [core.py:1] {text}\n"
        for second, (level, text) in enumerate(zip(levels, texts, strict=True))
    )
    return log + "INFO:     Shutting down\nINFO:     Application shutdown complete.\n" * (serves and stops)


def explained(*starts):
    """Each of `starts` holds the arguments of `start_log`. They follow each other by twenty minutes."""
    parser = LogParser(offline=True)
    for index, start in enumerate(starts):
        parser.feed(start_log(**{"minute": 20 * index, **start}).encode())
    parser.finish()
    return explain_runs([*parser.take_finished(), parser.run], lambda model: None)
