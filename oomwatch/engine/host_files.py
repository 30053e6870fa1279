"""The files that vLLM makes in /dev/shm under names of its own. Only an orderly shutdown removes them.

Its queues (`psm_*`) and NCCL's segments are left out: other programs use the same names.
"""

import re

from oomwatch.records.machine import StaleFile

_NAMED_FILES = 3
_NAME = re.compile(
    # KV offloading's region, in up to 32 segments (shared_offload_region.py), and the encoder's (ec_shared_region.py).
    r"vllm_(?:offload|ec)_[\w.-]+\.mmap(?:\.\d+)?"
    # The multimodal processor cache of type `shm`, under its new and its old name.
    r"|(?:vllm_mm_|VLLM_OBJECT_STORAGE_SHM_BUFFER)[\w-]*"
    r"|vllm_(?:routed_experts_buffer|engram)_[\w-]+",
    re.ASCII,
)


def is_vllm_file(name: str) -> bool:
    """Such a name needs no quoting in a shell."""
    return _NAME.fullmatch(name) is not None


def removal_text(files: list[StaleFile]) -> str:
    """Return the command that removes the largest of them. The segments of one region differ only in a last number."""
    stems = dict.fromkeys(re.sub(r"\.\d+$", "", file.path) for file in files)
    patterns = [stem + "*" * any(file.path.startswith(f"{stem}.") for file in files) for stem in stems]
    more = " (the JSON's `stale_files` lists more)" * (len(patterns) > _NAMED_FILES)
    return f"`rm {' '.join(patterns[:_NAMED_FILES])}`{more}"
