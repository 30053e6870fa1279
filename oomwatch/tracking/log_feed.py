"""The log as it comes in, handed to the server run that it belongs to."""

from oomwatch.logs.episodes import PoolReading
from oomwatch.logs.parser import LogParser
from oomwatch.records.observation import LogChunk
from oomwatch.tracking.exit_classification import failure_of, server_status
from oomwatch.tracking.lifecycle import Lifecycle
from oomwatch.tracking.server_run import ServerRun

# After the server's exit, its last lines have come in by then.
LAST_LINES_SECONDS = 1


class LogFeed:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.cursor: str | None = None
        self._lifecycle, self._parser = lifecycle, LogParser()
        self._ends_mid_line = False
        self._concluded: ServerRun | None = None

    @property
    def revision(self) -> int:
        return self._parser.revision

    def read(self, chunk: LogChunk) -> list[PoolReading]:
        """Return the new readings of the server that is serving."""
        parser = self._parser
        parser.feed(chunk.data, None if chunk.backlog else chunk.time)
        self.cursor = chunk.cursor or self.cursor
        steps, readings = parser.take_steps(), parser.take_readings()
        if chunk.backlog:
            self._lifecycle.on_backlog(chunk.time, [*parser.take_finished(), parser.run])
            return []
        self._ends_mid_line = not chunk.data.endswith(b"\n") if chunk.data else self._ends_mid_line
        self._hand_on(chunk.time)
        server_run = self._lifecycle.server_run
        if server_run.run is not parser.run or server_run.ending or server_run.served_at is None:
            return []
        server_run.serving.add_steps(chunk.time, steps)
        return readings

    def advance(self, now: float, report_is_near: bool, final: bool) -> None:
        """Tell the log's reader what the other sources know, and no line will say."""
        parser, server_run = self._parser, self._lifecycle.server_run
        if self._ends_mid_line and (final or report_is_near):
            self._ends_mid_line = False
            parser.flush()
            self._hand_on(now)
        elif self._lifecycle.has_outlived(parser.run, now):
            parser.begin_run()
            self._hand_on(now)
        is_open = server_run is not self._concluded and server_run.run is parser.run
        if is_open and self._died_unexplained(server_run, now, final):
            # An error that the server might have survived, had it gone on, is now known to be its last.
            self._concluded = server_run
            parser.finish()
            self._hand_on(now)

    def _hand_on(self, time: float) -> None:
        self._lifecycle.on_live_log(time, [*self._parser.take_finished(), self._parser.run])

    def _died_unexplained(self, server_run: ServerRun, now: float, final: bool) -> bool:
        ending = server_run.ending
        if ending is None or not ending.server_exited or server_run.logged_failure:
            return False
        last_exit = max([ending.time, *(exit.time for exit in ending.exits)])
        if not final and now < last_exit + LAST_LINES_SECONDS:
            return False
        stopped = server_run.was_asked_to_stop(by=ending.time)
        ended_well = server_status(ending) == 0 and not any(exit.status for exit in ending.exits)
        return failure_of(server_run, ending) is not None or (not stopped and not ended_well)
