"""Dating a prefill's first step. Metrics show a step when it ends, so that one passes as a pause."""

from collections.abc import Sequence

from oomwatch.tracking.work import Interval

# A scrape trails the step's end by up to a second. Taking off half of the mean errs on the side of the pause.
SCRAPE_LAG_SECONDS = 0.25


class FirstSteps:
    def __init__(self) -> None:
        self._idle_since: float | None = None
        # The first interval with work after a pause, until a first token has come.
        self._first: Interval | None = None
        self._second_step_seen = False

    def unseen_prefill(self, interval: Interval, earlier: Sequence[Interval]) -> tuple[float, float] | None:
        """Call for each interval. Return the start and end of an earlier stretch that it shows to be prefill."""
        work, was_idle = interval.work, bool(earlier) and earlier[-1].work.activity == "idle"
        if was_idle and work.moved:
            self._first, self._second_step_seen = interval, False
        found = self._after_pause(interval) if work.moved else None
        if work.activity == "idle":
            self._first = None
            self._idle_since = self._idle_since if was_idle else interval.start
        return found or _wait_before(interval, earlier)

    def _after_pause(self, interval: Interval) -> tuple[float, float] | None:
        work, first = interval.work, self._first
        if first is None or self._idle_since is None:
            return None
        began = None
        if work.mean_first_token_seconds is not None:
            # This alone reveals a prefill in the releases whose gauges stay frozen during it.
            began = interval.end - work.mean_first_token_seconds
        elif interval is not first and not self._second_step_seen and not work.generated_tokens:
            # The first step lasted about as long as the second.
            began, self._second_step_seen = first.end - (interval.end - first.end) - SCRAPE_LAG_SECONDS, True
        if work.generated_tokens:
            self._first = None
        return None if began is None else (max(began, self._idle_since), first.start)


def _wait_before(interval: Interval, earlier: Sequence[Interval]) -> tuple[float, float] | None:
    """Requests that stood still just before a prefill showed were waiting for its first step."""
    if interval.work.activity != "prefill" or interval.work.pool_bound:
        return None
    began = interval.start
    for one in reversed(earlier):
        stood_still = not one.work.moved and one.work.activity in ("decode", "unknown") and not one.work.pool_bound
        if one.work.stalled:
            return None
        if not stood_still or one.end != began:
            break
        began = one.start
    return (began, interval.start) if began < interval.start else None
