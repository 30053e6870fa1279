"""Lines that tell whether a server is up, stopping or dead, and how much weight an error has."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Literal

from oomwatch.engine.logs.phrases import finder, required_words
from oomwatch.records.failure import Frame

# `*_failing`: the root error follows. `*_failed`: it came before, or there is none.
# Only a server with a `worker_failing` may live on.
Sign = Literal["ready", "worker_failing", "start_failing", "step_failing", "start_failed", "engine_failed", "leaving"]

NO_ERROR_LINE = "The error's own line is missing"

_SIGNS: dict[Sign, tuple[str, ...]] = {
    "start_failing": ("EngineCore failed to start", "WorkerProc failed to start"),
    "step_failing": ("EngineCore encountered a fatal", "Engine background task failed", "EngineCore hit an exception"),
    "worker_failing": ("WorkerProc hit an exception", "Exception in worker ", "Error executing method"),
    "start_failed": (
        "Engine core initialization failed",
        "Engine process failed to start",
        "WorkerProc initialization failed",
    ),
    "engine_failed": (
        "EngineDeadError",
        "EngineCore encountered an issue",
        "AsyncLLM output_handler failed",
        "terminating server process",
        "Background loop has errored",
        "Engine loop has died",
    ),
    # The engine got a signal to stop.
    "leaving": ("Shutdown initiated (timeout=",),
    "ready": (
        "Application startup complete",
        "Starting vLLM API server",
        "Starting vLLM server on",
        "Processed prompts:",
    ),
}
_WORDS = tuple((words, sign) for sign, wordings in _SIGNS.items() for words in wordings)
ASKED_TO_STOP = "Asked to stop"
_TIME_LIMIT = "Stopped at the job's time limit"
_PREEMPTED = "Preempted by the job scheduler"
_NODE_FAILED = "Stopped by the job scheduler, because a node failed"
# A crash never brings these about. It may well bring about a cancellation or a Ctrl-C.
IMPOSED_STOPS = (_TIME_LIMIT, _PREEMPTED, _NODE_FAILED)
# The first match decides. The schedulers are Slurm, PBS, LSF, systemd, Kubernetes and `timeout`.
_STOPS = tuple(
    (re.compile(pattern), reason)
    for pattern, reason in (
        (
            r"DUE TO TIME LIMIT|job killed: (?:walltime|cput)|^TERM_(?:RUN|CPU)LIMIT|reached runtime time limit"
            r"|longer than (?:the )?specified deadline|timeout: sending signal",
            _TIME_LIMIT,
        ),
        (r"DUE TO PREEMPTION|^TERM_PREEMPT", _PREEMPTED),
        (r"DUE TO NODE FAILURE", _NODE_FAILED),
        (r" CANCELLED AT \d|^TERM_(?:OWNER|ADMIN)", "Cancelled in the job scheduler"),
        (r"^\^C|KeyboardInterrupt\s*$|signal=SIGINT", "Interrupted by Ctrl-C or SIGINT"),
        (r"^Terminated\s*$|[\d+-] +Terminated {2}.{0,200}(?:vllm|python)", "Stopped by SIGTERM"),
        # A machine's whole journal also tells of other services.
        (
            r"^Stopping (?!oomwatch).{0,200}(?:vllm|vLLM|VLLM).{0,200}\.\.\.$|State 'stop-sigterm' timed out",
            "Stopped by systemd",
        ),
        (r"Shutting down FastAPI|KeyboardInterrupt|shutdown triggered|^(?:INFO:\s+)?Shutting down\s*$", ASKED_TO_STOP),
    )
)
_STOP_MARKS = required_words(pattern for pattern, _ in _STOPS)
SIGN_MARKS = {words for words, _ in _WORDS} | _STOP_MARKS
_ANSWERED = r" HTTP/1\.[01]\\?\" 200"
INFERENCE_ANSWERED = re.compile(
    rf"POST /(?:v[12]/(?:chat/c|c|emb|res|mes|aud|sco|rer)|generate|invocations|pooling)\S{{0,200}}{_ANSWERED}"
)
_INFERENCE_IN_BYTES = re.compile(INFERENCE_ANSWERED.pattern.encode())
PROBE_ANSWERED = re.compile(rf"GET /(?:health|metrics|ping|v1/models){_ANSWERED}")

# The message says that the error was handled.
says_recovered = finder(
    r"fall(?:ing|s)?[ -]?back|skipp?(?:ing|ed)|retry|will try|ignor(?:ing|ed)|disabling|continuing"
    r"|allocation failed with OOM on device|memory mapping failed",
    re.I,
)
says_it_retries = finder(r"\bretrying\b|\btrying again", re.I, within=200)
# It speaks of running out of memory as something that could happen.
is_advice = finder(
    r"\b(?:if|may|might|could|can|avoid|prevent|in case of|risk of)\b(?! not|'t)"
    r"[^.:]{0,80}(?:out of memory|OutOfMemory|OOM)|out of memory(?: errors?)? (?:may|might|can|could) (?:occur|happen)",
    re.I,
)
# A person's words above a paste.
is_prose = finder(
    r"(?:\b(?:I|[Ww]e|[Mm]y|[Oo]ur|[Ww]hy|[Hh]ow|[Nn]o|without)|\[(?:Bug|Usage)\]:) [^.]{0,120}out of memory"
)
# What the surviving processes say when another has failed.
is_consequence = finder(
    r"Connection (?:reset|closed|refused)|Broken ?[Pp]ipe|EOFError|Cancelled|cancelled|TimeoutError|timed out|ZMQError"
    r"|collective operation timeout|Event loop is closed|SystemExit|Executor failed|recvValue"
    r"|Task finished unexpectedly|remote process exit|ncclRemoteError",
    within=400,
)
_REQUEST_ERROR = re.compile(
    r"maximum context length|longer than the maximum model length|VLLMValidationError|BadRequestError|ClientDisconnect"
    r"|RequestValidationError|HTTPException|NotFoundError: Error code"
)
_REQUEST_CODE = re.compile(
    r"serving|starlette/|fastapi/|uvicorn/|api_router|chat_utils|tool_parser|error_response|vllm/(?:parser|renderers)/"
    r"|structured_output/"
)
_ENGINE_CODE = re.compile(r"vllm\w*/(?:v1/)?(?:worker|executor|model_executor|attention|core)/|vllm/v1/engine/core\.py")
_MAIN_FUNCTIONS = {"<module>", "_run_module_as_main", "_bootstrap"}
_MAIN_FUNCTIONS |= {"run_engine_core", "run_mp_engine", "run_engine_loop", "run_server"}
# The text names vLLM, or something that vLLM runs on.
mentions_vllm = finder(
    r"vllm|cuda|nccl|nvidia|nvrm|torch|gpu|triton|rocm|engine ?core|kv.cache|huggingface|transformers|safetensors"
    r"|tensor.parallel|max.model.len|tokeniz|/v1/(?:chat|completions)|\bray(?:let)?\b|context length|quantiz"
    r"|flashinfer|flash.att|xformers|cublas|\[rank\d|shared memory broadcast|processed prompts|seq.len",
    re.I,
)
# Any Python server may print these, and a short excerpt of vLLM's log may hold nothing else.
could_be_from_vllm = finder(
    r"memory|\boom|/dev/shm|\btokens\b|\.py\b|uvicorn|server process \[|application (?:startup|shutdown)|^INFO: {2}",
    re.I,
)
# These modules log only once requests are being answered.
is_logged_while_serving = finder(r"(?:serving(?:_chat|_completion)?|async_llm(?:_engine)?)\.py$")


def read_sign(text: str) -> Sign | None:
    return next((sign for words, sign in _WORDS if words in text), None)


def read_stop(text: str) -> str | None:
    """Return how the server was told to stop, as a sentence without its full stop."""
    if not any(map(text.__contains__, _STOP_MARKS)):
        return None
    return next((reason for pattern, reason in _STOPS if pattern.search(text, 0, 2000)), None)


def count_answers(block: bytes, most: int) -> int:
    return len(list(islice(_INFERENCE_IN_BYTES.finditer(block), most)))


def fails_one_request(text: str, origin: str, frames: Sequence[Frame]) -> bool:
    """The error was raised while handling a request, outside the engine."""
    if _REQUEST_ERROR.search(text, 0, 400):
        return True
    if in_engine(frames) or ends_process(frames) or origin.rpartition("/")[2] in ("engine.py", "core.py"):
        return False
    return bool(_REQUEST_CODE.search(origin)) or any(_REQUEST_CODE.search(frame.file) for frame in frames)


def in_engine(frames: Sequence[Frame]) -> bool:
    return any(_ENGINE_CODE.match(frame.file) for frame in frames)


def ends_process(frames: Sequence[Frame]) -> bool:
    """The exception went all the way up. An import that fails inside a `try` also shows `<module>`, but not first."""
    return any(frame.function in _MAIN_FUNCTIONS for frame in frames[:1]) or any(
        frame.function == "run_engine_loop" for frame in frames
    )
