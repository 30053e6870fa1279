"""The batch that V1 prints when a step fails. It may span lines, and be cut anywhere."""

import re
from dataclasses import dataclass, field

from oomwatch.records.failure import FailedStep
from oomwatch.records.machine import Workload

_MAX_REQUESTS = 20_000
DUMP_MARKS = ("RequestData(", "num_scheduled_tokens=", "SchedulerStats(", "mm_position=")
_ID = r"'?([^\s,'{}]{1,200})'?"
# A number counts only with what ends it: at the end of a cut line it may have lost digits.
_END = r"(?=[,)\]}])"
_NEW = re.compile(rf"NewRequestData\(req_id={_ID}, ?prompt_token_ids_len=(\d{{1,9}}){_END}")
_CACHED_IDS = re.compile(r"CachedRequestData\(req_ids=\[([^\]]*)")
_COMPUTED = re.compile(r"num_computed_tokens=(\[[\d, ]*|\d{1,9})")
_OUTPUT = re.compile(r"num_output_tokens=\[([\d, ]*)")
_SCHEDULED = re.compile(r"(?<!total_)num_scheduled_tokens=\{([^{}]*)(\})?")
_DRAFTS = re.compile(r"scheduled_spec_decode_tokens=\{([^{}]*)")
_TOTAL = re.compile(rf"total_num_scheduled_tokens=\d{{1,9}}{_END}")
_MULTIMODAL = re.compile(
    r"scheduled_encoder_inputs=\{[^}]|mm_(?:features|inputs|positions|kwargs)=\[[^\]]|mm_position="
)
_PROMPT_LOGPROBS = re.compile(r"prompt_logprobs=-?\d")
_LOGPROBS_COUNT = re.compile(rf"prompt_logprobs=-?\d{{1,9}}{_END}")
_INTEGER = re.compile(r"\d{1,9}", re.ASCII)
_QUEUE = re.compile(rf"num_running_reqs=(\d{{1,9}}), ?num_waiting_reqs=(\d{{1,9}}){_END}")
_USAGE = re.compile(rf"(?:kv|gpu)_cache_usage=([01](?:\.\d{{1,20}})?|\d(?:\.\d{{1,20}})?e-\d\d){_END}")


def is_dump(text: str, origin: str) -> bool:
    return "dump_input" in origin or any(mark in text for mark in DUMP_MARKS)


@dataclass(slots=True)
class Dump:
    workload: Workload | None = None
    _prompts: dict[str, int] = field(default_factory=dict)
    _cached: list[str] = field(default_factory=list)
    _outputs: list[int] = field(default_factory=list)
    _scheduled: dict[str, int] = field(default_factory=dict)
    _drafts: dict[str, int] = field(default_factory=dict)
    _longest_context: int | None = None
    _prompt_logprobs: bool = False
    _multimodal: bool = False

    def read(self, text: str) -> str | None:
        """Returns the part that is fit to quote: figures only, since the rest can hold a request's words."""
        if len(self._prompts) < _MAX_REQUESTS:
            self._prompts.update((request, int(length)) for request, length in _NEW.findall(text))
        if ids := _CACHED_IDS.search(text):
            self._cached = [item.strip(" '") for item in ids[1].split(",")[:_MAX_REQUESTS] if item]
        if outputs := _OUTPUT.search(text):
            self._outputs = [int(number) for number in _INTEGER.findall(outputs[1])]
        computed = [int(number) for found in _COMPUTED.findall(text) for number in _INTEGER.findall(found)]
        if computed:
            self._longest_context = max(self._longest_context or 0, *computed)
        if scheduled := _SCHEDULED.search(text):
            items = scheduled[1].split(",")[: _MAX_REQUESTS if scheduled[2] else -1]
            pairs = (item.rpartition(":") for item in items[:_MAX_REQUESTS])
            self._scheduled = {
                request.strip(" '"): int(tokens) for request, _, tokens in pairs if _INTEGER.fullmatch(tokens.strip())
            }
        if drafts := _DRAFTS.search(text):
            lists = (item.partition(": [") for item in drafts[1].split("]")[:_MAX_REQUESTS])
            self._drafts = {request.strip(" ,'"): tokens.count(",") + 1 for request, _, tokens in lists if tokens}
        self._prompt_logprobs |= _PROMPT_LOGPROBS.search(text) is not None
        self._multimodal |= _MULTIMODAL.search(text) is not None
        quoted = [_LOGPROBS_COUNT.search(text), _TOTAL.search(text)]
        if queue := _QUEUE.search(text):
            usage = _USAGE.search(text)
            self.workload = Workload(int(queue[1]), int(queue[2]), float(usage[1]) if usage else None)
            quoted = [queue, usage]
        return " ... ".join(match[0] for match in quoted if match) or None

    def step(self) -> FailedStep | None:
        outputs = dict(zip(self._cached, self._outputs, strict=False))
        prefill, decode = [], []
        # Where the line was cut before the scheduled tokens, the requests are still known.
        for request, tokens in (self._scheduled or dict.fromkeys([*self._prompts, *outputs], 0)).items():
            is_prefill = request in self._prompts or outputs.get(request) == 0
            if is_prefill or tokens > 1 + self._drafts.get(request, 0):
                prefill.append(tokens)
            else:
                decode.append(tokens)
        if not prefill and not decode and not self._multimodal:
            return None
        return FailedStep(
            prefill_requests=len(prefill) or int(self._multimodal),
            prefill_tokens=sum(prefill),
            decode_requests=len(decode),
            decode_tokens=sum(decode),
            longest_prompt_tokens=max(self._prompts.values(), default=None),
            longest_context_tokens=self._longest_context,
            prompt_logprobs=self._prompt_logprobs,
            multimodal=self._multimodal,
        )
