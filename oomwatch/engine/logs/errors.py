"""Which kind of failure a message states, and its figures."""

import functools
import re
import signal
from dataclasses import dataclass, field

from oomwatch.engine.logs.allocation import read_allocation, read_free_check
from oomwatch.engine.logs.lifecycle_lines import is_advice
from oomwatch.engine.logs.phrases import find_count, find_sizes, phrase, required_words, squeeze
from oomwatch.records.failure import Allocation, FailureKind, Figures

MAX_MESSAGE_CHARACTERS = 8000
# The kernel names its victim. These names are vLLM's, Ray's, and those of the compilers that vLLM starts.
_VICTIM = r"[^)]{0,20}? (?:python|vllm|ray|pt_main|engine|worker|uvicorn|cicc|nvcc|ptxas|cc1plus)"

# The first match decides.
_WORDINGS: dict[FailureKind, re.Pattern[str]] = {
    "no_kv_blocks": phrase(
        """no available memory for the cache | valueerror: no available memory | cannot auto-fit max_model_len
        | of cpu memory reserved for it on node | frontend multimodal gpu decoding reserves
        | externally held weights on .{0,60} exceed"""
    ),
    "context_too_long": phrase(
        r"""to serve at least one request | kv cache is needed, which | larger than the available kv cache
        | that can be stored in kv cache | model's max seq len \(\d+\) is larger"""
    ),
    "free_memory_check": phrase(
        """is less than desired gpu | is less than the engine's budget | error: free memory on device
        | free memory on device .{0,40} on startup is"""
    ),
    "profiling_disturbed": phrase("error in memory profiling"),
    "state_cache": phrase("exceeds available mamba cache"),
    "swap_space_too_large": phrase("(?<!possibly) too large swap space"),
    "kv_pressure": phrase("due to the lack of cpu swap space | out of memory! no free blocks | nofreeblockserror"),
    "shared_memory": phrase(
        r"""insufficient space in /dev/shm | error while creating shared memory segment | failed to extend /dev/shm
        | /dev/shm .{0,120} no space left | no space left on device .{0,10} /(?:dev/shm|psm_)
        | unable to write to file </torch_ | insufficient shared memory \(shm\) | unable to allocate shared memory
        | out of shared memory \. please try to raise | pre-faulting the mapping failed"""
    ),
    "host_oom_kill": phrase(
        rf"""due to the node running low on memory | (?<!\D0 workers \(tasks/actors\)) killed due to memory pressure
        | ray\.exceptions\.outofme | rayoutofmemoryerror | out of memory: kill(?:ed)? process \d* \({_VICTIM}
        | oom-kill: .{{0,2000}} ,task={_VICTIM} | detected \d+ oom[-_]kill event | killed by the oom killer
        | kernel oom killer killed some | systemd-oomd killed (?:\d+|some) process
        | with result 'oom-kill' | (?:reason"?:"?|\d/\d|^) oomkilled (?!"?[:=]) | oomkilled"?[:=] true
        | node was low on resource: memory | was oomkilled | ray killed this worker
        | exceeded job memory limit | job killed: v?mem \d | ^term_memlimit | task \d+: out of memory"""
    ),
    "host_allocation": phrase(
        r"""defaultcpuallocator: | is less than desired cpu memory | less than requested memory for kv
        | cuda(?:hostalloc|mallochost|hostregister) .{0,120} (?:out of memory|cudaerrormemoryallocation)
        | failed to cuda host alloc | cannot (?:map|populate) [\d.]+ gib of | pinned host pool needs"""
    ),
    "gpu_allocation": phrase(
        r"""(?:cuda|hip|[xnh]pu|musa) out of mem | (?:cuda|hip) (?:driver|runtime)? (?:error|fail) .{0,160}?
        out of memory | \[(?:cuda|hip)\]: out of memory | cudaerrormemoryallocation | hiperroroutofmemory
        | error_out_of_(?:device_)?memory | (?:blas|dnn|solver|sparse|fft)(?:_status)?_alloc_failed
        | failed to cuda [cm]alloc | allocation on device \d* (?:would exceed|$) | not enough gpu memory
        | nvml_success == r internal assert failed .{0,80} cachingallocator | has a total capaci?ty of \d
        | total capacity; \d | is reserved by pytorch but unallocated | torch\.(?:cuda\.)?outofme
        | ^outofmemoryerror | hsa_status_error_out_of_resources .{0,300} free mem: \d{1,2} mb
        | resource_exhausted: .{0,200} (?:hbm|allocat) | allocation failed with oom on device
        | pt_devmem allocation failed
        | (?:error: cuda|error: hip) (?:error:)? out (?:of (?:m|me|mem|memo|memor)?)? $"""
    ),
}
# These general words count only where none of the wordings above does.
_GENERAL_WORDS: dict[FailureKind, re.Pattern[str]] = {
    "host_allocation": phrase(
        r"""(?<!outof)(?<!peer) memoryerror (?:[:(]|$) | \[errno 12\] | std::bad_alloc
        | memory allocation of \d+ bytes failed
        | ^(?!.{0,400}ibv_) .{0,400}? cannot allocate memory (?!in static tls)"""
    ),
    "gpu_allocation": phrase(
        "(?:runtimeerror: .{0,200}?|error:) out of memory | error: cuda oom | error: hip oom | error: gpu oom"
    ),
}
_KINDS = (*_WORDINGS.items(), *_GENERAL_WORDS.items())
# In the words of a lack of memory: a kernel's on-chip limit, a driver that won't start, an RDMA registration.
_LOOK_ALIKES = phrase("error: out of resource: | unexpected error from cudagetdevicecount | failed to register address")
# Every squeezed message of those kinds holds one of these.
ERROR_WORDS = required_words(pattern for _, pattern in _KINDS)

DIED = re.compile(
    r"(?<!_tracker: process )died unexpectedly|core exited unexpectedly|died, exit code"
    r"|died with exit code|Failed core proc\(s\): \{'|unexpectedly with exit code"
    r"|worker died or was killed|(?:ActorDied|RayActor|WorkerCrashed)Error"
    # As bash, zsh and srun report it: after a PID, a job's number, the shell's name or a task's number.
    r"|(?:^|\d |\d\][+-]? +|sh: |task [\d,-]+: )"
    r"(?:Killed|killed|Bus error|Segmentation fault|Illegal instruction|Aborted)(?: {2}| *\(core dumped\)|$)"
    r"|terminated by signal SIG(?:KILL|BUS|SEGV|ILL|ABRT)|Signal \d+ \(SIG(?:KILL|BUS|SEGV|ILL|ABRT)\) received by"
    r"|Fatal [Pp]ython error: ?(?:Bus error|Segmentation fault|Illegal instruction)"
    r"|Caught signal \d+|Segfault encountered"
    r"|\*\*\* SIG(?:BUS|SEGV|ILL|ABRT) received"
    r"|exited with code 1(?:3[24-9])|Main process exited, code=(?:killed|dumped), status=(?!15|2/)"
    r"|Main process exited, code=exited, status=13[24-9]/"
)
DEATH_MARKS = required_words([DIED])
_EXIT_STATUS = re.compile(r"(?:exit ?code:?|with code|exited, status=|proc\(s\): \{'[^']{1,80}':) ?(-?\d{1,3})\b")
_SIGNAL_NUMBER = re.compile(r"(?:Caught signal |code=(?:killed|dumped), status=)(\d{1,2})")
_SIGNAL_WORDS = {
    signal.SIGBUS: ("Bus error", "SIGBUS"),
    signal.SIGSEGV: ("Segmentation fault", "Segfault", "* SIGSEGV", "(SIGSEGV)", "signal SIGSEGV"),
    signal.SIGILL: ("Illegal instruction", "SIGILL"),
    signal.SIGABRT: ("Aborted", "SIGABRT"),
    signal.SIGKILL: ("Killed", " killed  ", "(SIGKILL)", "signal SIGKILL"),
}

_SIZES = {
    "kv_needed_bytes": phrase("{size} kv cache is needed"),
    "kv_available_bytes": phrase(r"available kv cache memory \({size}"),
    "swap_bytes": phrase(r"swap space\. {size} out of"),
    "host_used_bytes": phrase(r"was {size} / \d | is used \({number} / | anon-rss: {size}"),
    "host_limit_bytes": phrase(r"{size} total cpu memory | was [\d.]+gb / {size} | is used \([\d.]+ / {size}"),
    "shm_needed_bytes": phrase("{size} required,"),
    "shm_free_bytes": phrase("required, {size} free"),
}
_SEGMENT_BYTES = phrase(r"\(size {count}\) | /dev/shm/\S{1,40}? to {count} bytes")
_COUNTS = {
    "fitting_tokens": phrase(r"maximum model length is {count} [.a-z] | stored in kv cache \({count}\)"),
    "state_blocks": phrase(r"mamba cache blocks \({count}\)"),
    "warmup_requests": phrase("with {count} dummy requests"),
}
_SETTINGS = {
    "--max-model-len": phrase(r"max seq len \((\d{1,10})\)"),
    "--max-num-seqs": phrase(r"max_num_seqs \((\d{1,10})\) exceeds"),
    "--gpu-memory-utilization": phrase(r"desired [gc]pu memory utilization \((\d\.?\d{0,20}),"),
}


@dataclass(frozen=True, slots=True)
class Error:
    kind: FailureKind
    allocation: Allocation | None = None
    figures: Figures = field(default_factory=Figures)
    # Values of flags that the message shows to be in effect.
    settings: dict[str, str] = field(default_factory=dict)


# Every rank and every request of a dead engine repeats the same words.
@functools.lru_cache(maxsize=64)
def read_error(text: str) -> Error | None:
    """A memory failure or a death. None for any other text, other errors included."""
    text = text[:MAX_MESSAGE_CHARACTERS]
    squeezed = squeeze(text)
    if any(map(squeezed.__contains__, ERROR_WORDS)) and not _LOOK_ALIKES.search(squeezed):
        for kind, pattern in _KINDS:
            if pattern.search(squeezed):
                error = _with_figures(kind, squeezed)
                guessed = kind == "gpu_allocation" and error.allocation is None and is_advice(text)
                return None if guessed else error
    if DIED.search(text.strip()):
        return Error("process_died", figures=Figures(exit_status=_exit_status(text)))
    return None


def status_of_exit_code(code: int) -> int:
    """Shells and container runtimes report a signal as 128 more than its number."""
    return 128 - code if 128 < code < 160 else code


def _with_figures(kind: FailureKind, squeezed: str) -> Error:
    figures = Figures(**find_sizes(_SIZES, squeezed))
    for name, pattern in _COUNTS.items():
        setattr(figures, name, find_count(pattern, squeezed))
    if kind == "host_allocation" and (node := read_free_check(squeezed)) and node.total_bytes:
        figures.host_limit_bytes = node.total_bytes
        figures.host_used_bytes = node.total_bytes - (node.free_bytes or 0)
    if kind == "shared_memory" and figures.shm_needed_bytes is None:
        figures.shm_needed_bytes = find_count(_SEGMENT_BYTES, squeezed)
    settings = {flag: found[1] for flag, pattern in _SETTINGS.items() if (found := pattern.search(squeezed))}
    return Error(kind, _allocation(kind, squeezed), figures, settings)


def _allocation(kind: FailureKind, squeezed: str) -> Allocation | None:
    if kind == "free_memory_check":
        return read_free_check(squeezed)
    return read_allocation(squeezed) if kind in ("gpu_allocation", "host_allocation") else None


def _exit_status(text: str) -> int | None:
    if match := _EXIT_STATUS.search(text):
        return status_of_exit_code(int(match[1]))
    if match := _SIGNAL_NUMBER.search(text):
        return -int(match[1])
    return next((-int(number) for number, words in _SIGNAL_WORDS.items() if any(w in text for w in words)), None)
