"""When to ask /health. A dead engine's metrics look like an idle one's, and each request adds a line to vLLM's log."""

import math

from oomwatch.records.observation import EngineMetrics
from oomwatch.sources.target import Target

# /health is asked after no metric has changed for this long: with requests running, or with a dead engine;
# on an idle server; and on an idle server whose engine's exit would be noticed anyway.
STUCK_SECONDS, IDLE_SECONDS, WATCHED_IDLE_SECONDS = 2.0, 4.0, 10.0
# The server takes a moment to learn that its engine is gone.
AFTER_EXIT_SECONDS = 3.0


class HealthCheck:
    def __init__(self, target: Target) -> None:
        self.healthy = True
        self._target, self._engine_exits = target, target.engine_exits
        self._engines: list[EngineMetrics] = []
        self._sign_of_life = self._exit_seen = -math.inf

    def is_due(self, engines: list[EngineMetrics], now: float) -> bool:
        if engines != self._engines and self.healthy:
            self._sign_of_life = now
        self._engines = engines
        if self._engine_exits != self._target.engine_exits:
            self._engine_exits, self._exit_seen = self._target.engine_exits, now
        if now - self._exit_seen < AFTER_EXIT_SECONDS:
            patience = 0.0
        elif not self.healthy or any(engine.running or engine.waiting for engine in engines):
            patience = STUCK_SECONDS
        else:
            patience = WATCHED_IDLE_SECONDS if self._target.engine_watched else IDLE_SECONDS
        return now - self._sign_of_life >= patience

    def record(self, status: int | None, now: float) -> None:
        """Other answers, such as a proxy's or none, say nothing of the engine. Before 0.10 a dead one gives 500."""
        self._sign_of_life = now
        if status in (200, 500, 503):
            self.healthy = status == 200
