"""The phases of a serving server, from its scrapes and, where it logs them, its steps or stats lines."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from oomwatch.logs.episodes import PoolReading
from oomwatch.records.machine import Workload
from oomwatch.records.observation import EngineMetrics, Scrape
from oomwatch.records.run import StatsLine, Step
from oomwatch.records.stall import Stall
from oomwatch.records.vocabulary import Phase
from oomwatch.tracking.first_steps import FirstSteps
from oomwatch.tracking.phases import PhaseTrack
from oomwatch.tracking.progress import engine_number
from oomwatch.tracking.work import EngineWork, Interval, Pool, Work, is_pool_bound, restarted, together

# Scrapes further apart say nothing of what lay between them.
BLIND_SECONDS = 5
STATS_LINE_SECONDS = 10
# A prefill that comes this close to an interval's edge takes all of it, or a busy server's phases would flicker.
SNAP_SECONDS = 0.4
# A step that only generates takes far less, also on a CPU.
LONGEST_DECODE_SECONDS = 10


class Serving:
    """The phases of one server run. Each interval is painted in hindsight, when the reading that ends it arrives."""

    def __init__(self, track: PhaseTrack) -> None:
        self.intervals: deque[Interval] = deque(maxlen=64)
        self.workload = Workload()
        self.scraped_at: float | None = None
        # While the probe is on, it paints the phases.
        self.probed = False
        # The present stall, and whether it has lasted long enough for the warning.
        self.stall: Stall | None = None
        self.stalled = False
        self._track = track
        self._moved_at: dict[str, float] = {}
        self._logged_work: dict[str, Work] = {}
        self._engines: dict[str, EngineWork] = {}
        self._steps: list[tuple[float, Step]] = []
        self._largest_prompt = self._largest_batch = 0.0
        self._first_steps = FirstSteps()

    def is_blind(self, now: float) -> bool:
        return self.scraped_at is None or now - self.scraped_at > BLIND_SECONDS

    def is_reset(self, scrape: Scrape) -> bool:
        return any(restarted(work.latest, now) for now in scrape.engines if (work := self._engines.get(now.engine)))

    def add_scrape(self, scrape: Scrape, pool: Pool, just_loaded: bool) -> Interval:
        """`just_loaded`: the load was seen to end a moment ago, so the counters began at zero then."""
        start = min((self.scraped_at if self.probed else self._track.end) or scrape.time, scrape.time)
        blind = self.is_blind(scrape.time) and not just_loaded
        works = []
        for index, metrics in enumerate(scrape.engines):
            if metrics.engine not in self._engines:
                self._engines[metrics.engine] = EngineWork(_untouched(metrics) if just_loaded else metrics)
            work = self._engines[metrics.engine].advance(metrics, pool)
            works.append(self._unless_still(work, metrics.engine, index, scrape.time))
        self.scraped_at, self.workload = scrape.time, _workload(scrape.engines)
        work = together(works)
        if blind:
            if not self.probed:
                self._track.extend(scrape.time, "unknown")
            start, work = scrape.time, replace(work, mean_first_token_seconds=None)
        elif work.activity == "unknown" and not work.moved and self._was_decoding:
            self._track.paint(max(self._moved_at.values()), start, "unknown")
        return self._add(start, scrape.time, work)

    def readings(self, scrape: Scrape) -> list[PoolReading]:
        """A stalled engine's gauges are old, so they give none."""
        labels = [each.engine for index, each in enumerate(scrape.engines) if not self._is_stalled(each.engine, index)]
        return [PoolReading(label, self._engines[label].workload, scrape.time) for label in labels]

    def set_stall(self, stall: Stall | None, stalled: bool, now: float) -> None:
        if stall and stalled and not self.stalled and not stall.engines:
            self._track.paint(now - stall.seconds, self._track.end or now, "unknown")
        self.stall, self.stalled = stall, stalled

    def add_steps(self, time: float, steps: list[Step]) -> None:
        """Lines that arrive together are of steps that ran one after the other."""
        ended = time - sum(step.seconds for step in steps)
        for step in steps:
            ended += step.seconds
            self._steps.append((ended, step))

    def add_stats(self, time: float, lines: list[StatsLine], max_num_seqs: int | None, seconds: float) -> Interval:
        """Take one moment's lines, in place of a scrape. Their rates are means over the `seconds` before."""
        for line in lines:
            self._logged_work[line.engine] = _work_in(line, self._logged_work.get(line.engine), max_num_seqs, seconds)
        latest = {line.engine: line.workload for line in lines}
        preemptions = (self.workload.preemptions or 0) + sum(line.workload.preemptions or 0 for line in lines)
        self.workload = replace(_workload(list(latest.values())), preemptions=preemptions)
        # A line that is a little late leaves no gap.
        follows_on = self.intervals and time - self.intervals[-1].end < 1.5 * seconds
        start = self.intervals[-1].end if follows_on else time - seconds
        return self._add(start, time, together([self._logged_work[engine] for engine in latest]))

    def pass_blindly(self, now: float) -> None:
        """Time goes by without scrapes."""
        start = self._track.end or now
        if self.probed:
            self._steps = []
        elif not self._steps:
            self._track.extend(now, "unknown")
        elif now - start >= 1:
            self._add(start, now, Work("unknown"))

    @property
    def _was_decoding(self) -> bool:
        work = self.intervals[-1].work if self.intervals else Work("unknown")
        return work.activity == "decode" and not work.pool_bound

    def _is_stalled(self, label: str, index: int) -> bool:
        engines = self.stall.engines if self.stall else []
        return self.stalled and (not engines or engine_number(label, index) in engines)

    def _unless_still(self, work: Work, label: str, index: int, time: float) -> Work:
        """An engine's last activity is carried over only for as long as one step may take."""
        if work.moved or label not in self._moved_at:
            self._moved_at[label] = time
        elif self._is_stalled(label, index):
            return Work("unknown", running=work.running, stalled=True)
        elif work.activity == "decode" and time - self._moved_at[label] >= LONGEST_DECODE_SECONDS:
            return replace(work, activity="unknown")
        return work

    def _add(self, start: float, end: float, work: Work) -> Interval:
        steps, self._steps = self._steps, []
        if steps:
            work = _with_steps(work, [step for _, step in steps])
        interval = Interval(
            start,
            end,
            work,
            larger_prompt=work.mean_new_prompt_tokens > 1.1 * self._largest_prompt,
            larger_batch=work.running > self._largest_batch,
        )
        self._largest_prompt = max(self._largest_prompt, work.mean_new_prompt_tokens)
        self._largest_batch = max(self._largest_batch, work.running)
        if not self.probed:
            self._paint(interval, steps)
        self.intervals.append(interval)
        return interval

    def _paint(self, interval: Interval, steps: list[tuple[float, Step]]) -> None:
        phase: Phase = "kv_growth" if interval.work.pool_bound else interval.work.activity
        if phase == "prefill" and steps:
            self._paint_steps(interval, steps)
        else:
            self._track.paint(interval.start, interval.end, phase)
        unseen = self._first_steps.unseen_prefill(interval, self.intervals)
        if unseen and not steps:
            self._track.paint(*unseen, "prefill")

    def _paint_steps(self, interval: Interval, steps: list[tuple[float, Step]]) -> None:
        prefills = [(ended - step.seconds, ended) for ended, step in steps if step.prompt_tokens]
        start, end = (prefills[0][0], prefills[-1][1]) if prefills else (interval.start, interval.end)
        if abs(start - interval.start) < SNAP_SECONDS or not steps[0][1].generated_tokens:
            start = min(start, interval.start)
        if end > interval.end - SNAP_SECONDS or not prefills or steps[-1][1].prompt_tokens:
            end = interval.end
        self._track.paint(interval.start, start, "decode")
        self._track.paint(start, end, "prefill")
        self._track.paint(max(end, interval.start), interval.end, "decode")


def _work_in(line: StatsLine, before: Work | None, max_num_seqs: int | None, seconds: float) -> Work:
    prompted, generated, load = line.prompt_tokens_per_second or 0, line.generated_tokens_per_second or 0, line.workload
    # A line that was cut has no rates.
    generating = bool(load.running if line.generated_tokens_per_second is None else generated)
    return Work(
        "prefill" if prompted else "decode" if generated else "unknown" if load.running else "idle",
        moved=bool(prompted or generated),
        pool_bound=is_pool_bound(bool(before and before.pool_bound), load, generating, max_num_seqs),
        prompt_tokens=prompted * seconds,
        generated_tokens=generated * seconds,
        running=load.running or 0,
    )


def _untouched(metrics: EngineMetrics) -> EngineMetrics:
    """The same engine before its first request."""
    figures = {name: 0 for name in EngineMetrics.__slots__ if type(getattr(metrics, name)) in (int, float)}
    return replace(metrics, **figures)  # type: ignore[arg-type]


def _with_steps(work: Work, steps: list[Step]) -> Work:
    """vLLM's own account of its steps wins over what the metrics suggest."""
    prompt_tokens = sum(step.prompt_tokens for step in steps)
    return replace(
        work,
        activity="prefill" if prompt_tokens else "decode",
        moved=True,
        prompt_tokens=prompt_tokens,
        generated_tokens=sum(step.generated_tokens for step in steps),
    )


def _workload(engines: Sequence[EngineMetrics | Workload]) -> Workload:
    def total(figures: list[float | None]) -> int | None:
        known = [figure for figure in figures if figure is not None]
        return int(sum(known)) if known else None

    return Workload(
        running=total([engine.running for engine in engines]),
        waiting=total([engine.waiting for engine in engines]),
        kv_usage=max((engine.kv_usage for engine in engines if engine.kv_usage is not None), default=None),
        preemptions=total([engine.preemptions for engine in engines]),
    )
