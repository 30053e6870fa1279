"""The log as it comes in, handed to the life that it tells of."""

from oomwatch.logs.parser import LogBook
from oomwatch.records.observation import LogChunk
from oomwatch.records.run import StatsLine
from oomwatch.tracking.exit_classification import failure_of
from oomwatch.tracking.lifecycle import Lifecycle
from oomwatch.tracking.server_run import Life

# After the server's exit, its last lines have come in by then.
LAST_LINES_SECONDS = 1


class LogFeed:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.cursor: str | None = None
        self._lifecycle, self._book = lifecycle, LogBook()
        self._ends_mid_line = False
        self._stats_read = 0
        self._concluded: Life | None = None

    @property
    def revision(self) -> int:
        return self._book.revision

    def read(self, chunk: LogChunk) -> StatsLine | None:
        """Return a new stats line of the server that is serving."""
        book = self._book
        book.feed(chunk.data, None if chunk.backlog else chunk.time)
        self.cursor = chunk.cursor or self.cursor
        steps, has_new_stats = book.take_steps(), book.stats_seen > self._stats_read
        self._stats_read = book.stats_seen
        if chunk.backlog:
            self._lifecycle.on_backlog(chunk.time, [*book.take_finished(), book.run])
            return None
        self._ends_mid_line = not chunk.data.endswith(b"\n") if chunk.data else self._ends_mid_line
        self._hand_on(chunk.time)
        life = self._lifecycle.life
        if life.run is not book.run or life.ending or life.served_at is None:
            return None
        life.serving.add_steps(chunk.time, steps)
        return book.run.stats[-1] if has_new_stats and book.run.stats else None

    def advance(self, now: float, report_is_near: bool, final: bool) -> None:
        """Tell the log's reader what the other sources know, and no line will say."""
        book, life = self._book, self._lifecycle.life
        if self._ends_mid_line and (final or report_is_near):
            self._ends_mid_line = False
            book.flush()
            self._hand_on(now)
        elif self._lifecycle.has_outlived(book.run, now):
            book.begin_run()
            self._hand_on(now)
        if life is not self._concluded and life.run is book.run and self._died_unexplained(life, now, final):
            # An error that the server might have survived, had it gone on, is now known to be its last.
            self._concluded = life
            book.finish()
            self._hand_on(now)

    def _hand_on(self, time: float) -> None:
        self._lifecycle.on_live_log(time, [*self._book.take_finished(), self._book.run])

    def _died_unexplained(self, life: Life, now: float, final: bool) -> bool:
        ending = life.ending
        if ending is None or not ending.server_exited or life.logged_failure:
            return False
        last_exit = max([ending.time, *(exit.time for exit in ending.exits)])
        if not final and now < last_exit + LAST_LINES_SECONDS:
            return False
        stopped = life.was_asked_to_stop(by=ending.time)
        return failure_of(life, ending) is not None or (not stopped and any(exit.status for exit in ending.exits))
