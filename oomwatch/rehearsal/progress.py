"""How far a load's held prompts have got, by vLLM's metrics."""

from dataclasses import dataclass

from oomwatch.records.observation import Scrape
from oomwatch.records.units import counted


@dataclass(slots=True)
class Progress:
    # So many should run at once, for so many steps.
    wanted: int
    steps: int
    # The scrape from before they were sent.
    before: Scrape
    most_running: int = 0
    fullest: float = 0.0
    preempted: bool = False
    # One has ended, so no more will run at once than have.
    ebbing: bool = False
    reached: bool = False
    # One waited, and the pool had no room for another of their size.
    blocked: bool = False
    _generated_when_full: float | None = None

    def add(self, scrape: Scrape) -> None:
        def rise(figure: str) -> float:
            return _total(scrape, figure) - _total(self.before, figure)

        running = int(_total(scrape, "running"))
        self.most_running = max(self.most_running, running)
        self.preempted, self.ebbing = rise("preemptions") > 0, rise("finished_requests") > 0
        for engine in scrape.engines:
            usage, own = engine.kv_usage or 0, engine.running or 0
            self.fullest = max(self.fullest, usage)
            self.blocked |= bool(engine.waiting and own > 0 and running < self.wanted and usage + usage / own > 1)
        if self._generated_when_full is not None:
            self.reached = rise("generation_tokens") >= self._generated_when_full + self.steps * self.wanted
        elif min(running, rise("first_tokens")) >= self.wanted:
            self._generated_when_full = rise("generation_tokens")

    def is_over(self, until_preempted: bool) -> bool:
        """Return whether holding them longer would show nothing more."""
        return self.reached or self.preempted or self.ebbing or (self.blocked and not until_preempted)

    @property
    def pool_ran_out(self) -> bool:
        return self.preempted or (self.blocked and self.most_running < self.wanted)

    def text(self) -> str:
        pool = f"ran out at {self.fullest:.0%}" if self.pool_ran_out else f"reached {self.fullest:.0%}"
        return f"The pool {pool}, with {self.most_running:,} of {counted(self.wanted, 'request')} running at once."


def _total(scrape: Scrape, figure: str) -> float:
    return sum(getattr(engine, figure) or 0 for engine in scrape.engines)
