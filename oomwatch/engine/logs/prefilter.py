"""Finds the few lines of a block that are worth reading, without a step of Python for each line."""

# Every line that a reader must see holds one of these, or closely follows a line that does.
_NEEDLES = b"|".join(
    (
        # Errors and deaths.
        b"rror:|rror(|rror,|ERROR|CRITICAL|Traceback|, line |xception|Interrupt|emory|OOM|oom-kill|oom_kill|Killed",
        b" killed| died |exited with|exited unexpectedly|xit code|core dumped|Segmentation|Bus error|* SIG|bad_alloc",
        b"_ALLOC_|/dev/shm|NCCL WARN|NVRM: Xid|is preempted |of block_manager|_tokens={",
        # Starts and stops.
        b"args: |server version|  version |Initializing a|oading |to load model|max model len|Chunked prefill",
        b"Resolved architecture|KV cache size|for KV cache|U blocks|concurrency|apturing|init engine|Starting vLLM",
        b"startup complete|Processed prompts|hutting down|hutdown trig|It took |profile run|auto reduced",
        # Pastes, and oomwatch's own output.
        b"vllm serve|vllm.entrypoints|docker run|export |LLM(|MiB |Container ID|probe,|confidence: |oomwatch_incident",
    )
).split(b"|")
# Ordinary lines differ only in their numbers and ids. Without these characters, a block has few distinct lines.
_VARYING = b"0123456789abcdef"
_SKELETONS = tuple((needle, needle.translate(None, _VARYING)) for needle in _NEEDLES)
_REQUEST = b"Received request"
_REQUEST_SKELETON = _REQUEST.translate(None, _VARYING)
_HEAD_BYTES = 400


def notable_starts(block: bytes) -> list[int]:
    """The offsets at which such lines start, in order. A logged request is never one, whatever its prompt says."""
    distinct = set(block.translate(None, _VARYING).split(b"\n"))
    skeleton = b"\n".join([line for line in distinct if _REQUEST_SKELETON not in line[:_HEAD_BYTES]])
    starts = set()
    for needle, needle_skeleton in _SKELETONS:
        found = block.find(needle) if needle_skeleton in skeleton else -1
        while found >= 0:
            start = block.rfind(b"\n", 0, found) + 1
            if block.find(_REQUEST, start, min(found, start + _HEAD_BYTES)) < 0:
                starts.add(start)
            found = block.find(needle, block.index(b"\n", found))
    return sorted(starts)
