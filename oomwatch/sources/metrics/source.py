"""Scrapes vLLM once a second, and at most once more when the GPU's use has risen."""

import contextlib
import json
import math
import re
import time
from dataclasses import replace

from oomwatch.engine.metrics import parse_metrics
from oomwatch.net.client import NoAnswer, read_body
from oomwatch.records.observation import Scrape, ScrapeFailed
from oomwatch.records.units import MIB
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.address import Address
from oomwatch.sources.metrics.health import HealthCheck
from oomwatch.sources.source import Clock, Emit, Unavailable
from oomwatch.sources.target import Server, Target

INTERVAL_SECONDS = 1.0
# Two scrapes closer than this tell no more than one.
LEAST_GAP_SECONDS = 0.2
SCRAPE_SECONDS, SIDE_REQUEST_SECONDS = 2.5, 1.0
# A server stops listening a little before it exits.
CLOSING_SECONDS = 3.0
VERSION_RETRY_SECONDS = 30.0
# An engine adds about 60 KB to a scrape.
MAX_ANSWER_BYTES = 8 * MIB
# Nothing listens there. A port forwarder with nothing behind it accepts, then hangs up.
ABSENT = ("refused", "hung_up")
NO_PORT = "this node works for the leader of its replica, and has no API server"
CHECK_URL = "Check that --vllm-url is the address of vLLM's own API server."


class MetricsSource:
    name: SourceName = "vllm_metrics"
    deadline_seconds = SCRAPE_SECONDS + SIDE_REQUEST_SECONDS + 0.25

    def __init__(self, address: Address | None, target: Target, clock: Clock) -> None:
        self._given, self._target, self._clock = address, target, clock
        self._address = address or Address()
        self._client = self._address.client()
        self._last_regular = self._last_extra = -math.inf
        self._extra_asked = False
        self._trouble: Unavailable | None = None
        # When it last answered, and which process was the server then.
        self._answered: tuple[float, Server | None] = (-math.inf, None)
        # The start time of a server that holds our address and is not ours.
        self._stranger: float | None = None
        self._version: str | None = None
        self._ask_version_at = -math.inf
        self._health = HealthCheck(target)

    def ask_for_extra(self) -> bool:
        """From any thread. True if the source should be woken for it."""
        if wanted := self._trouble is None and not self._extra_asked:
            self._extra_asked = True
        return wanted

    def poll(self, emit: Emit) -> float:
        if self._given is None and not self._target.searched:
            raise Unavailable("looking for vLLM's process", state="waiting", retry_seconds=0.1)
        if self._given is None and self._target.has_no_port:
            self._forget_server()
            # A refusal from before that was known says nothing.
            emit(ScrapeFailed(self._clock(), refused=False))
            raise Unavailable(NO_PORT, "For the phases and the KV pool, see oomwatch on the leader.", "off")
        now = self._clock()
        if now >= self._next_scrape():
            if now >= self._last_regular + INTERVAL_SECONDS:
                self._last_regular = now
            else:
                self._last_extra = now
            self._extra_asked = False
            self._trouble = self._scrape(emit)
        delay = max(0.0, self._next_scrape() - self._clock())
        if self._trouble:
            raise replace(self._trouble, retry_seconds=delay)
        return delay

    def _next_scrape(self) -> float:
        regular = self._last_regular + INTERVAL_SECONDS
        extra = max(self._last_extra + INTERVAL_SECONDS, self._last_regular + LEAST_GAP_SECONDS)
        worthwhile = self._extra_asked and max(extra, self._clock()) <= regular - LEAST_GAP_SECONDS
        return extra if worthwhile else regular

    def _scrape(self, emit: Emit) -> Unavailable | None:
        server = self._target.server
        if self._given is None and server and server.address and server.address != self._address:
            self._address, self._client = server.address, server.address.client()
            self._forget_server()
        try:
            status, body = self._get("/metrics", SCRAPE_SECONDS)
        except NoAnswer as error:
            kind = error.kind
            emit(ScrapeFailed(self._clock(), kind in ABSENT, kind == "timed_out", kind == "unreachable"))
            return self._explain_silence(error, server)
        now = self._clock()
        self._answered = (now, server)
        reading = parse_metrics(body if status == 200 else b"", now)
        if reading.scrape and self._is_anothers(reading.scrape, server):
            emit(ScrapeFailed(now, refused=True))
            remedy = "If vLLM serves on another port, give --vllm-url."
            return Unavailable(f"the vLLM at {self._address} is not the watched process", remedy, "waiting")
        emit(self._complete(reading.scrape) if reading.scrape else ScrapeFailed(now, refused=False))
        if reading.flaw:
            return Unavailable(f"{self._address}/metrics has {reading.flaw}", CHECK_URL)
        return None if reading.scrape else self._explain_answer(status, body)

    def _get(self, path: str, seconds: float) -> tuple[int, bytes]:
        deadline = time.monotonic() + seconds
        try:
            response = self._client.open(path, seconds)
        except NoAnswer as error:
            # The server may close a kept connection at any time.
            if error.kind != "hung_up" or (self._trouble and self._trouble.state == "waiting"):
                raise
            response = self._client.open(path, max(0.01, deadline - time.monotonic()))
        return response.status, read_body(response, MAX_ANSWER_BYTES)

    def _is_anothers(self, scrape: Scrape, server: Server | None) -> bool:
        """An address that we guessed may be held by a server that is older than ours."""
        if self._given or scrape.started is None:
            return False
        if server and scrape.started < server.started - 2:
            self._stranger = scrape.started
        return scrape.started == self._stranger

    def _complete(self, scrape: Scrape) -> Scrape:
        if self._target.answering and scrape.started != self._target.answering_started:
            self._forget_server()
        self._target.answering_started, self._target.answering = scrape.started, True
        if not self._learn_version() and self._health.is_due(scrape.engines, scrape.time):
            status = None
            with contextlib.suppress(NoAnswer):
                status, _ = self._get("/health", SIDE_REQUEST_SECONDS)
            self._health.record(status, scrape.time)
        return replace(scrape, version=self._version, healthy=self._health.healthy)

    def _learn_version(self) -> bool:
        """Ask once for each server, and say whether a request was made."""
        if self._clock() < self._ask_version_at:
            return False
        self._ask_version_at = self._clock() + VERSION_RETRY_SECONDS
        with contextlib.suppress(NoAnswer, ValueError, LookupError, TypeError, RecursionError):
            _, body = self._get("/version", SIDE_REQUEST_SECONDS)
            self._ask_version_at = math.inf
            version = json.loads(body[:1000])["version"]
            self._version = version if re.fullmatch(r"[\w.+-]{1,64}", version) else None
        return True

    def _forget_server(self) -> None:
        self._target.answering, self._target.answering_started = False, None
        self._version, self._ask_version_at = None, -math.inf
        self._health = HealthCheck(self._target)

    def _explain_silence(self, error: NoAnswer, server: Server | None) -> Unavailable:
        reason = f"{self._address} {error}"
        if error.kind not in ABSENT:
            return Unavailable(reason, f"If vLLM is running, it is stuck or overloaded. {CHECK_URL}")
        self._forget_server()
        answered_at, answerer = self._answered
        same_process = server and answerer and (server.pid, server.start) == (answerer.pid, answerer.start)
        if same_process and self._clock() - answered_at > CLOSING_SECONDS:
            return Unavailable(f"{reason}, although vLLM's process is still there", "Look at the end of vLLM's log.")
        return Unavailable(f"{reason}: vLLM is loading or not running", CHECK_URL, "waiting")

    def _explain_answer(self, status: int, body: bytes) -> Unavailable:
        url = f"{self._address}/metrics"
        if status != 200:
            remedy = "Put the credentials in --vllm-url, or use vLLM's own port." if status in (401, 403) else None
            return Unavailable(f"{url} answers with status {status}", remedy or CHECK_URL)
        if body[:200].lstrip().startswith(b"<"):
            return Unavailable(f"{url} answers with a web page, not with metrics", CHECK_URL)
        self._learn_version()
        if self._version:
            remedy = "Start vLLM without --disable-log-stats. That flag hides the phases and the KV pool."
            return Unavailable(f"vLLM {self._version} exports none of its own metrics at {url}", remedy)
        return Unavailable(f"{url} has none of vLLM's metrics, so it may not be vLLM", CHECK_URL)
