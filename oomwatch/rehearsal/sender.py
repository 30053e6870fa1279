"""Sends loads to the server that the rehearsal started."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Literal

from oomwatch.engine import api
from oomwatch.engine.metrics import parse_metrics
from oomwatch.net.client import Client, NoAnswer, read_body
from oomwatch.net.posts import Answer, Posts
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuState
from oomwatch.records.observation import Scrape
from oomwatch.records.shape import ModelShape
from oomwatch.records.units import MIB, counted, format_duration, shortened
from oomwatch.rehearsal import images
from oomwatch.rehearsal.limits import Limits, limits_of
from oomwatch.rehearsal.loads import ANSWER_SECONDS, MOST_IMAGES, Burst, Load
from oomwatch.rehearsal.progress import Progress
from oomwatch.rehearsal.prompts import Prompts

End = Literal["answered", "refused", "failed", "timeout"]
_POLL_SECONDS, _GET_SECONDS = 0.1, 30.0
_MAX_GET_BYTES, _LONGEST_MESSAGE = 16 * MIB, 200


@dataclass(frozen=True, slots=True)
class Outcome:
    end: End
    seconds: float
    # Why it wasn't answered, or what a bound cut.
    note: str | None = None
    pool_ran_out: bool = False


class _Unanswered(Exception):
    def __init__(self, end: End, note: str) -> None:
        self.end, self.note = end, note


class Sender:
    """Call `limits` before `send`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url, self._client = url, Client(url)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._numbers = itertools.count(1)

    def limits(self, launch: Launch, kv_tokens: int | None, shape: ModelShape | None, gpu: GpuState | None) -> Limits:
        try:
            answer = self._get(api.MODELS)
        except NoAnswer as error:
            raise UserError(f"vLLM {error}, when asked for {api.MODELS}") from None
        model, context = api.served_model(answer.body)
        if model is None or context is None:
            raise UserError(f"vLLM's {api.MODELS} names no model with its context: {_quoted(answer)}")
        limits = limits_of(launch, kv_tokens, shape, gpu, model, context)
        self._prompts, refusals = Prompts(limits.vocabulary), []
        for route in (api.COMPLETIONS, *api.POOLING):
            self._limits = replace(limits, route=route)
            # A server that fails here fails its first load too, and is reported there.
            if (problem := self._check()) is None or problem.end != "refused":
                return self._limits
            refusals.append(problem.note)
        raise UserError(f"{model} neither completes nor pools text, so it can't be rehearsed. {refusals[0]}")

    def send(self, load: Load) -> Outcome:
        began, notes, progress, problem = time.monotonic(), [load.note], None, None
        try:
            with Posts(self._url, ANSWER_SECONDS) as held:
                progress = self._hold(load, held, notes)
                self._ask(load, held, progress, notes)
        except TimeoutError:
            problem = _timeout(time.monotonic() - began)
        except _Unanswered as error:
            problem = error
        if problem is None or problem.end == "refused":
            # An engine can die after its last answer.
            after = self._check()
            problem = after if after and after.end != "refused" else problem
        note = " ".join(filter(None, [problem.note if problem else None, *notes])) or None
        ran_out = progress is not None and progress.pool_ran_out
        return Outcome(problem.end if problem else "answered", time.monotonic() - began, note, ran_out)

    def _hold(self, load: Load, posts: Posts, notes: list[str | None]) -> Progress | None:
        """Send the held prompts, and return once as many run together as will."""
        bursts, limits = [burst for burst in load.bursts if burst.held_steps], self._limits
        if not bursts:
            return None
        wanted = min(sum(len(burst.prompts) for burst in bursts), limits.sequences * limits.engines)
        before = self._idle_scrape(load.seconds)
        progress = Progress(wanted, max(burst.held_steps for burst in bursts), before) if before else None
        if progress is None and load.pool_must_hold:
            raise _Unanswered("refused", "Without vLLM's metrics, it can't be told whether the pool runs out.")
        deadline = time.monotonic() + load.seconds
        for burst in bursts:
            self._post(posts, load.name, burst)
        while posts.unanswered and not (progress and progress.is_over(until_preempted=load.pool_must_hold)):
            if time.monotonic() > deadline:
                proves_nothing = load.pool_must_hold and not (progress and progress.pool_ran_out)
                if proves_nothing or not load.fills_pool:
                    raise TimeoutError
                notes.append(f"Stopped after {format_duration(load.seconds)} to save time.")
                break
            self._watch(posts, progress)
        if progress is None:
            notes.append("Without vLLM's metrics, it is unknown how many requests ran at once.")
        elif load.pool_must_hold and progress.most_running < wanted and not progress.pool_ran_out:
            raise _Unanswered("refused", f"vLLM ended a request before all had begun. {progress.text()}")
        elif load.fills_pool or progress.most_running < wanted:
            notes.append(progress.text())
        return progress

    def _ask(self, load: Load, held: Posts, progress: Progress | None, notes: list[str | None]) -> None:
        """Send the other bursts, and return once all are answered."""
        with Posts(self._url, load.seconds) as posts:
            for burst in load.bursts:
                if burst.images:
                    notes.append(self._show_images(load, burst))
                elif not burst.held_steps:
                    self._post(posts, load.name, burst)
            deadline = time.monotonic() + load.seconds
            # In a pool that has run out, they would wait for all of the held answers.
            while posts.unanswered and time.monotonic() < deadline and progress and not progress.pool_ran_out:
                self._watch(posts, progress)
            held.wait(0)
            _raise_for(held.answers)
            if progress:
                held.close()
            _await(posts, deadline)

    def _watch(self, posts: Posts, progress: Progress | None) -> None:
        posts.wait(_POLL_SECONDS)
        _raise_for(posts.answers)
        if progress and (scrape := self._scrape()):
            progress.add(scrape)

    def _show_images(self, load: Load, burst: Burst) -> str:
        """Only the server knows what an image takes. So single ones find the size, and then as many go as fit."""

        def first_taken(sides: list[int], count: int = 1) -> tuple[int, int] | None:
            """Return the first side that isn't refused, and the request's tokens."""
            for side in sides:
                pngs = [self._prompts.png(side) for _ in range(count)]
                body = api.images_body(self._limits.model, pngs, burst.answer_tokens, burst.options)
                try:
                    answer = self._answer(load.name, api.CHAT, body, load.seconds)
                    return side, api.prompt_tokens(answer.body) or burst.image_tokens
                except _Unanswered as error:
                    if error.end != "refused":
                        raise
                    refusals.append(error)
            return None

        refusals: list[_Unanswered] = []
        if (first := first_taken(images.first_sides(burst.image_tokens))) is None:
            raise refusals[-1]
        side, tokens = first_taken(images.larger_sides(*first, burst.image_tokens)) or first
        note = f"The largest image had {side:,} x {side:,} pixels, and took {counted(tokens, 'token')}."
        if (count := min(burst.images, burst.prompts[0] // tokens)) <= 1:
            return note
        cut = ", though more would fit" if count == MOST_IMAGES < burst.prompts[0] // tokens else ""
        taken = first_taken([min(side, images.side_of_many(count))], count)
        return f"{note} Then {count} were sent in one request{cut}." + ("" if taken else f" {refusals[-1].note}")

    def _check(self) -> _Unanswered | None:
        """Return what keeps the server from answering the smallest request."""
        try:
            self._answer("check", self._limits.route, next(self._bodies(Burst((1,)))), ANSWER_SECONDS)
        except TimeoutError:
            return _timeout(ANSWER_SECONDS)
        except _Unanswered as error:
            return error
        return None

    def _answer(self, name: str, route: str, body: bytes, seconds: float) -> Answer:
        with Posts(self._url, seconds) as posts:
            posts.add(route, self._headers_for(name), body)
            _await(posts, time.monotonic() + seconds)
            return posts.answers[0]

    def _post(self, posts: Posts, name: str, burst: Burst) -> None:
        for body in self._bodies(burst):
            posts.add(self._limits.route, self._headers_for(name), body)

    def _headers_for(self, name: str) -> dict[str, str]:
        id = f"rehearse-{name}-{next(self._numbers)}"
        return {**self._headers, "Content-Type": "application/json", api.ID_HEADER: id}

    def _bodies(self, burst: Burst) -> Iterator[bytes]:
        """Many prompts share a request, so that a batch needs few connections."""
        size = max(1, min(api.MOST_PROMPTS_IN_A_REQUEST, api.MOST_TOKENS_IN_A_REQUEST // max(burst.prompts)))
        for first in range(0, len(burst.prompts), size):
            prompts = [self._prompts.tokens(count) for count in burst.prompts[first : first + size]]
            yield api.prompts_body(self._limits.route, self._limits.model, prompts, burst.answer_tokens, burst.options)

    def _idle_scrape(self, seconds: float) -> Scrape | None:
        """Return the metrics once the last load's abandoned requests are gone."""
        deadline = time.monotonic() + seconds
        while (scrape := self._scrape()) and time.monotonic() < deadline:
            if not any(engine.running or engine.waiting for engine in scrape.engines):
                break
            time.sleep(_POLL_SECONDS)
        return scrape

    def _scrape(self) -> Scrape | None:
        try:
            return parse_metrics(self._get(api.METRICS).body, time.time()).scrape
        except NoAnswer:
            return None

    def _get(self, path: str) -> Answer:
        response = self._client.open(path, _GET_SECONDS, self._headers)
        return Answer(response.status, read_body(response, _MAX_GET_BYTES))


def _await(posts: Posts, deadline: float) -> None:
    _raise_for(posts.answers)
    while posts.unanswered:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        posts.wait(left)
        _raise_for(posts.answers)


def _raise_for(answers: list[Answer]) -> None:
    for answer in answers:
        if answer.status is None:
            raise _Unanswered("failed", "vLLM closed the connection.")
        # 501 and 503 are a route that the model lacks, and a full queue.
        if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR and answer.status not in (501, 503):
            raise _Unanswered("failed", f"vLLM answered {_quoted(answer)}")
        if answer.status != HTTPStatus.OK or api.error_message(answer.body):
            raise _Unanswered("refused", f"vLLM refused it with {_quoted(answer)}")


def _quoted(answer: Answer) -> str:
    message = api.error_message(answer.body)
    return f"status {answer.status}" + (f': "{shortened(message, _LONGEST_MESSAGE)}"' if message else ".")


def _timeout(seconds: float) -> _Unanswered:
    return _Unanswered("timeout", f"vLLM didn't answer within {format_duration(seconds)}.")
