"""The batch that V1 prints when a step fails. It may span lines, and be cut anywhere."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from oomwatch.engine.redaction import safe_id
from oomwatch.records.failure import FailedStep
from oomwatch.records.machine import Workload
from oomwatch.records.step import MOST_REQUESTS, Request

_MAX_REQUESTS = 20_000
DUMP_MARKS = ("RequestData(", "num_scheduled_tokens=", "SchedulerStats(", "mm_position=")
# A number counts only with what ends it: at the end of a cut line it may have lost digits.
_END = r"(?=[,)\]}])"
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
# An id holds whatever the client sent as X-Request-Id, and only a list's items are quoted.
_NEW_MARK = "NewRequestData(req_id="
_NEW = re.compile(rf"(.*?), ?prompt_token_ids_len=(\d{{1,9}}|None){_END}")
_CACHED_ID = re.compile(rf"({_STRING}|[^\s,'\"\]]+)(?:, ?|(?=(\])))")
_TOKENS_ITEM = re.compile(r"(?!\})(.+?): ?(\d{1,9})(?:, ?|(?=(\})))")
_LIST_ITEM = re.compile(r"(?!\})(.+?): \[([-\d, ]*)\](?:, ?|(?=(\})))")
_CACHED_IDS = re.compile(r"CachedRequestData\(req_ids=\[")
_SCHEDULED = re.compile(r"(?<!total_)num_scheduled_tokens=\{")
_DRAFTS = re.compile(r"scheduled_spec_decode_tokens=\{")
_MEDIA = re.compile(r"scheduled_encoder_inputs=\{")
# The options that cost memory, with the values at which they cost none (vllm/sampling_params.py).
_FREE_VALUES: dict[str, tuple[float, ...]] = {
    "prompt_logprobs": (),
    "logprobs": (),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
}
_COUNTS = ("prompt_logprobs", "logprobs", "top_k")
# A string is matched only to pass over it: stop words are the client's text. The line may end inside one.
_MAYBE_CUT_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
_OPTION = re.compile(rf"{_MAYBE_CUT_STRING}|\b({'|'.join(_FREE_VALUES)})=(-?\d{{1,9}}(?:\.\d{{1,20}})?){_END}")
_CLIENTS_WORDS = re.compile(rf"\b(stop|bad_words)=\[(?:(?:{_MAYBE_CUT_STRING})(?:, )?)+")
# An id with one of these could pass for a part of the dump. Each such id takes a pass over the line.
_MISLEADING, _MOST_MISLEADING = re.compile(r"[=}]|: "), 64
_COMPUTED = re.compile(r"num_computed_tokens=(\[[\d, ]*|\d{1,9})")
_OUTPUT = re.compile(r"num_output_tokens=\[([\d, ]*)")
_TOTAL = re.compile(rf"total_num_scheduled_tokens=\d{{1,9}}{_END}")
_MULTIMODAL = re.compile(
    r"scheduled_encoder_inputs=\{[^}]|mm_(?:features|inputs|positions|kwargs)=\[[^\]]|mm_position="
)
_PROMPT_LOGPROBS = re.compile(r"[ (]prompt_logprobs=-?\d")
_LOGPROBS_COUNT = re.compile(rf"prompt_logprobs=-?\d{{1,9}}{_END}")
_INTEGER = re.compile(r"\d{1,9}", re.ASCII)
_QUEUE = re.compile(rf"num_running_reqs=(\d{{1,9}}), ?num_waiting_reqs=(\d{{1,9}}){_END}")
_USAGE = re.compile(rf"(?:kv|gpu)_cache_usage=([01](?:\.\d{{1,20}})?|\d(?:\.\d{{1,20}})?e-\d\d){_END}")


def is_dump(text: str, origin: str) -> bool:
    return "dump_input" in origin or any(mark in text for mark in DUMP_MARKS)


@dataclass(slots=True)
class Dump:
    workload: Workload | None = None
    # Only a request's first step shows its length and its options.
    _new: dict[str, Request] = field(default_factory=dict)
    _cached: list[str] = field(default_factory=list)
    _outputs: list[int] = field(default_factory=list)
    _scheduled: dict[str, int] = field(default_factory=dict)
    _drafts: dict[str, int] = field(default_factory=dict)
    _media: dict[str, int] = field(default_factory=dict)
    # By such an id, the name that stands in for it.
    _aliases: dict[str, str] = field(default_factory=dict)
    _longest_context: int | None = None
    _prompt_logprobs: bool = False
    _multimodal: bool = False

    def read(self, text: str) -> str | None:
        """Returns the part that is fit to quote: figures only, since the rest can hold a request's words."""
        text = self._without_clients_text(text)
        self._read_new(text)
        self._cached = [name for name, _ in _items(_CACHED_IDS, _CACHED_ID, text)] or self._cached
        if outputs := _OUTPUT.search(text):
            self._outputs = [int(number) for number in _INTEGER.findall(outputs[1])]
        computed = [int(number) for found in _COMPUTED.findall(text) for number in _INTEGER.findall(found)]
        if computed:
            self._longest_context = max(self._longest_context or 0, *computed)
        scheduled = {name: int(item[2]) for name, item in _items(_SCHEDULED, _TOKENS_ITEM, text)}
        self._scheduled = scheduled or self._scheduled
        self._drafts = _lengths(_DRAFTS, text) or self._drafts
        self._media = _lengths(_MEDIA, text) or self._media
        self._prompt_logprobs |= _PROMPT_LOGPROBS.search(text) is not None
        self._multimodal |= _MULTIMODAL.search(text) is not None
        quoted = [_LOGPROBS_COUNT.search(text), _TOTAL.search(text)]
        if queue := _QUEUE.search(text):
            usage = _USAGE.search(text)
            self.workload = Workload(int(queue[1]), int(queue[2]), float(usage[1]) if usage else None)
            quoted = [queue, usage]
        return " ... ".join(match[0] for match in quoted if match) or None

    def step(self) -> FailedStep | None:
        requests = list(self._requests())
        prefill = [request.scheduled_tokens or 0 for request in requests if request.prefill]
        decode = [request.scheduled_tokens or 0 for request in requests if not request.prefill]
        if not requests and not self._multimodal:
            return None
        ids = {alias: name for name, alias in self._aliases.items()}
        costliest = heapq.nlargest(MOST_REQUESTS, requests, key=_cost)
        return FailedStep(
            prefill_requests=len(prefill) or int(self._multimodal),
            prefill_tokens=sum(prefill),
            decode_requests=len(decode),
            decode_tokens=sum(decode),
            longest_prompt_tokens=max((request.prompt_tokens or 0 for request in requests), default=0) or None,
            longest_context_tokens=self._longest_context,
            prompt_logprobs=self._prompt_logprobs,
            multimodal=self._multimodal,
            requests=[replace(each, id=safe_id(ids.get(each.id, each.id))) for each in costliest],
        )

    def _without_clients_text(self, text: str) -> str:
        text = _CLIENTS_WORDS.sub(r"\1=[", text)
        new = [_unquoted(head[1]) for part in text.split(_NEW_MARK, _MAX_REQUESTS)[1:] if (head := _NEW.match(part))]
        for name in [*new, *(name for name, _ in _items(_CACHED_IDS, _CACHED_ID, text))]:
            if _MISLEADING.search(name) and len(self._aliases) < _MOST_MISLEADING:
                self._aliases.setdefault(name, f"\0{len(self._aliases)}")
        for name in sorted(self._aliases, key=len, reverse=True):
            text = text.replace(name, self._aliases[name])
        return text

    def _read_new(self, text: str) -> None:
        """A request with a picture spans lines, so what precedes a line's first mark is the last request's."""
        for index, part in enumerate(text.split(_NEW_MARK, _MAX_REQUESTS - len(self._new))):
            if index and (head := _NEW.match(part)):
                name, part = _unquoted(head[1]), part[head.end() :]
                self._new[name] = Request(name, None if head[2] == "None" else int(head[2]))
            elif index or not self._new:
                continue
            sampling, name = part.partition("SamplingParams(")[2].partition("block_ids=")[0], next(reversed(self._new))
            self._new[name] = replace(self._new[name], **_costly_options(sampling))

    def _requests(self) -> Iterator[Request]:
        outputs = dict(zip(self._cached, self._outputs, strict=False))
        # Where the line was cut before the scheduled tokens, the requests are still known.
        for name in dict.fromkeys([*self._new, *(self._scheduled or outputs)]):
            tokens = self._scheduled.get(name)
            prefill = name in self._new or outputs.get(name) == 0 or (tokens or 0) > 1 + self._drafts.get(name, 0)
            request = self._new.get(name) or Request(name)
            yield replace(request, scheduled_tokens=tokens, prefill=prefill, media_items=self._media.get(name))


def _items(opening: re.Pattern[str], item: re.Pattern[str], text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield the id and the match of each whole item after `opening`. An item's last group is the closing bracket."""
    found = opening.search(text)
    for _ in range(_MAX_REQUESTS):
        if not (found := found and item.match(text, found.end())):
            return
        yield _unquoted(found[1]), found
        if found[item.groups]:
            return


def _lengths(opening: re.Pattern[str], text: str) -> dict[str, int]:
    return {name: item[2].count(",") + 1 for name, item in _items(opening, _LIST_ITEM, text) if item[2]}


def _unquoted(name: str) -> str:
    return name[1:-1] if name[:1] in "'\"" and name[-1:] == name[:1] else name


def _costly_options(sampling: str) -> dict[str, Any]:
    given = {name: float(value) for name, value in _OPTION.findall(sampling) if name}
    costly = {name: value for name, value in given.items() if value not in _FREE_VALUES[name]}
    return {name: int(value) if name in _COUNTS else value for name, value in costly.items()}


def _cost(request: Request) -> tuple[int, int, int, bool]:
    """Return a key that orders requests by their memory: media, then prompt logprobs, then tokens, then sampling."""
    tokens = request.scheduled_tokens or request.prompt_tokens or 0
    options = any(getattr(request, name) is not None for name in _FREE_VALUES)
    return request.media_items or 0, tokens * (request.prompt_logprobs is not None), tokens, options
