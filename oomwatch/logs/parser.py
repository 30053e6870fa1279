"""A log, read bit by bit into runs and their failures. Pure, and bounded in memory however long it is fed."""

from collections import deque
from dataclasses import replace
from functools import partial
from itertools import islice

from oomwatch.engine.logs import lifecycle_lines, run_lines, stats, tracebacks
from oomwatch.engine.logs.blocks import LineBlocks
from oomwatch.engine.logs.clock import elapsed
from oomwatch.engine.logs.envelopes import EnvelopeDecoder
from oomwatch.engine.logs.errors import DIED
from oomwatch.engine.logs.line import Line
from oomwatch.engine.logs.pasted_command import CommandReader
from oomwatch.engine.logs.prefilter import notable_starts
from oomwatch.logs.episodes import Episodes, LazyLine, PoolReading
from oomwatch.logs.failures import ANSWERS_THAT_PROVE_LIFE
from oomwatch.logs.keys import FailureKeys
from oomwatch.logs.own_output import OwnOutput
from oomwatch.logs.pastes import Pastes
from oomwatch.logs.quoted_first import absorb_quoted_error
from oomwatch.logs.run_reader import KEPT_STATS, Outcome, RunReader
from oomwatch.logs.traces import OpenTraces
from oomwatch.records.failure import Failure
from oomwatch.records.run import Run, Step

KEPT_RUNS, _KEPT_STEPS = 200, 1000
# Of a saved log's failures that weren't fatal. `explain` spends about 50 ms and 60 KiB on each.
KEPT_SURVIVED = 250
# Every line is read at the head of a file, which is all of a paste, and for a while after one that was recognised.
_HEAD_LINES, _FOLLOWING_LINES = 1000, 12
_RESTART_SECONDS = 900
_STATS_MARK, _STEP_MARK = stats.STATS_MARK.encode(), stats.STEP_MARK.encode()


class LogParser:
    """`offline`: the log is saved, so pastes count, and episodes are among its runs' failures.

    `run` is then up to date only after `flush` or `finish`. A daemon takes the readings, to join them to its scrapes.
    """

    def __init__(self, source: str = "log", offline: bool = False) -> None:
        self.dropped_runs = self.dropped_failures = 0
        # Whether any line was of vLLM or of what it runs on, and whether any at least could have been.
        self.saw_vllm = self.saw_related = False
        self._offline = offline
        self._keys, self._pastes = FailureKeys(), Pastes()
        self._episodes = Episodes(self._new_episode)
        self._readings: deque[PoolReading] = deque(maxlen=KEPT_STATS)
        self._on_reading = self._episodes.add if offline else self._readings.append
        self._reader = RunReader(self._keys, self._on_reading)
        # A daemon takes them after every chunk.
        self._finished: deque[Run] = deque(maxlen=KEPT_RUNS if offline else None)
        self._steps: deque[Step] = deque(maxlen=_KEPT_STEPS)
        # Of a quiet server's stats lines only the latest are kept, so they are read as late as possible.
        self._unread_stats: deque[str] = deque(maxlen=KEPT_STATS)
        self._earlier_revisions = 0
        self._command_came_first = False
        self._time: float | None = None
        self.begin_file(source)

    @property
    def run(self) -> Run:
        return self._reader.run

    @property
    def revision(self) -> int:
        return self._earlier_revisions + self._reader.run_builder.revision

    @property
    def cut_lines(self) -> int:
        """In the file being read."""
        return self._blocks.cut_lines

    def begin_file(self, source: str, reversed_lines: int | None = None) -> None:
        """What is fed next comes from another file. `reversed_lines`: it has so many, and is fed from its last."""
        self._source, self._reversed_lines = source, reversed_lines
        self._blocks, self._decoder, self._own_output = LineBlocks(), EnvelopeDecoder(), OwnOutput()
        self._lines_read, self._read_until = 0, _HEAD_LINES
        self._in_request = False
        self._reader.starts.begin_file()

    def feed(self, data: bytes, time: float | None = None) -> None:
        """`time` stamps the failures and events first seen in `data`."""
        self._time = time
        for block in self._blocks.split(data):
            self._read_block(block)
        if self._offline:
            return
        self._catch_up()
        # A progress bar names the stage long before its line ends.
        if drawn := self._blocks.take_redrawn():
            for line in self._lines_of(drawn, self._lines_read + 1, self._decoder):
                self._read(line)

    def flush(self) -> None:
        """Take a last line that has no newline. Feeding may go on."""
        self._read_block(self._blocks.flush())
        self._catch_up()

    def finish(self) -> None:
        """The input is over, so an error that nothing followed is the end of its run."""
        self.flush()
        self._close_run(ends_input=True)
        if ending := self._pastes.termination():
            self.run.termination, line = ending
            self._reader.failures.note_end(line, line.text)
            self.saw_vllm = True
        runs = [*self._finished, self.run]
        if len(runs) > 1 and absorb_quoted_error(runs[0], runs[1]):
            self._finished.popleft()
        self._pastes.give_command(self.run.launch)
        self._pastes.give_rest([*self._finished, self.run])

    def begin_run(self) -> None:
        """The process is known to have ended. The next start-up lines are of the run that this opens."""
        if self._reader.run_builder.revision:
            self._open_run()

    def take_finished(self) -> list[Run]:
        runs = list(self._finished)
        self._finished.clear()
        return runs

    def take_steps(self) -> list[Step]:
        steps = list(self._steps)
        self._steps.clear()
        return steps

    def take_readings(self) -> list[PoolReading]:
        readings = [replace(reading, time=self._time) for reading in self._readings]
        self._readings.clear()
        return readings

    def _new_episode(self, first: PoolReading) -> Failure:
        run_builder, line = self._reader.run_builder, first.line() if first.line else Line("")
        return run_builder.add_failure(run_builder.new_failure(line, "kv_pressure", line.text, fatal=False))

    def _close_run(self, ends_input: bool = False) -> None:
        self._reader.failures.finish()
        # A paste that ends on a full pool with requests waiting shows an episode, however few its lines.
        self._episodes.close(count_spell=ends_input and not self.run.failures and not self.run.stopping)
        self.dropped_failures += self._reader.run_builder.dropped_failures
        runs = [*self._finished, self.run] if self._offline else []
        for owner, failure in [(run, each) for run in runs for each in run.failures if not each.fatal][:-KEPT_SURVIVED]:
            owner.failures.remove(failure)
            self.dropped_failures += 1

    def _open_run(self, traces: OpenTraces | None = None) -> None:
        self._close_run()
        if len(self._finished) == self._finished.maxlen:
            self.dropped_runs += 1
            # A crash loop must not push out the start that its failures are compared with.
            if self._finished[0].serving and not any(run.serving for run in islice(self._finished, 1, None)):
                del self._finished[1]
        self._finished.append(self.run)
        self._earlier_revisions = self.revision + 1
        self._reader = RunReader(self._keys, self._on_reading, traces)

    def _read_block(self, block: bytes) -> None:
        notable = deque(notable_starts(block))
        position = 0
        while position < len(block):
            if self._lines_read >= self._read_until:
                while notable and notable[0] < position:
                    notable.popleft()
                start = notable[0] if notable else len(block)
                self._skim(block[position:start])
                position = start
                if not notable:
                    return
            self._catch_up()
            end = block.index(b"\n", position)
            self._lines_read += 1
            for line in self._lines_of(block[position:end], self._lines_read, self._decoder):
                if self._read(line):
                    self._read_until = max(self._read_until, self._lines_read + _FOLLOWING_LINES)
            position = end + 1

    def _lines_of(self, stored: bytes, number: int, decoder: EnvelopeDecoder) -> list[Line]:
        lines = decoder.lines(stored)
        if self._reversed_lines is not None:
            number = self._reversed_lines + 1 - number
        for line in lines:
            line.source, line.number, line.read_at = self._source, number, self._time
        return lines

    def _read(self, line: Line) -> bool:
        """Whether the lines after it deserve a look."""
        text, reader = line.text, self._reader
        of_a_client = reader.client_text.holds(line, self.run.serving)
        if not text.strip():
            return False
        self.saw_vllm = self.saw_vllm or bool(
            line.origin.endswith(".py") or lifecycle_lines.mentions_vllm(line.prefix + text)
        )
        if self._own_output.holds(line):
            return True
        self._keys.last_stamp = line.stamp or self._keys.last_stamp
        if reader.traces.shows_code(line):
            return False
        of_a_request = line.of_request or (self._in_request and _could_be_prompt(line))
        self._in_request = of_a_request and not text.rstrip().endswith(run_lines.REQUEST_ENDS)
        if of_a_client or of_a_request:
            reader.on_client_text(line, of_a_request)
            return reader.client_text.goes_on_unstamped
        headed = f"{line.level} {line.stamp} {text}" if line.stamp else f"{line.prefix} {text}"
        if run_lines.STATS_COUNTS in text and self._read_stats(headed, lambda: line):
            return False
        if stats.STEP_MARK in text and (step := stats.read_step(headed)):
            self._steps.append(step)
            reader.on_work(None)
            return False
        if self._offline and self._is_another_attempt(line):
            self._pastes.give_command(self.run.launch)
            self._open_run()
        if self._offline and self._pastes.read(line):
            return True
        was_started = self.run.started
        outcome = self._reader.read(line)
        if outcome is Outcome.NEXT_RUN:
            self._end_at(line)
            was_started, outcome = None, self._reader.read(line)
        if self.run.started and not was_started:
            self._pastes.give_command(self.run.launch)
        if not self.saw_vllm and not self.saw_related:
            self.saw_related = tracebacks.error_name(text) is not None or lifecycle_lines.could_be_from_vllm(text)
        return outcome is Outcome.RECOGNISED

    def _is_another_attempt(self, line: Line) -> bool:
        """People paste each command that they tried above its error. A command may also follow its own error."""
        if not self._reader.failures.failed:
            self._command_came_first = self._pastes.has_command or self.run.launch.argv is not None
            return False
        return self._command_came_first and line.level is None and CommandReader().starts(line.text)

    def _end_at(self, line: Line) -> None:
        reader = self._reader
        by_a_node = reader.nodes.begins_another(line)
        by_an_error = reader.failures.failed and not by_a_node and not reader.starts.begins_another(line)
        reader.failures.finish()
        last, gap = reader.last_line, elapsed(reader.run_builder.clock, line.clock)
        soon = last and last.source == line.source and 0 < (gap or 0) < _RESTART_SECONDS
        if soon and reader.run.is_server and not reader.failures.failed and not by_a_node:
            reader.failures.note_end(line, "It started again with no error and no shutdown before this line")
        if by_an_error:
            self._pastes.give_command(self.run.launch)
        self._open_run(reader.traces if by_an_error else None)

    def _read_stats(self, text: str, line: LazyLine) -> bool:
        found = stats.read_stats(text)
        if found is None:
            return False
        self.saw_vllm = True
        if self._reader.is_another_servers(found):
            # So the last one that served didn't die when this one started.
            next((run for run in reversed(self._finished) if run.served and not run.failures), Run()).end = None
            self._open_run()
        self._reader.on_stats(found, line)
        return True

    def _skim(self, span: bytes) -> None:
        """Ordinary lines: of these, only stats, steps and answered requests tell anything."""
        first, self._lines_read = self._lines_read + 1, self._lines_read + span.count(b"\n")
        reader = self._reader
        if answers := lifecycle_lines.count_answers(span, ANSWERS_THAT_PROVE_LIFE):
            reader.on_answers(answers, self._time)
        if _STEP_MARK in span:
            steps = (stats.read_step(text) for _, text in stats.last_lines_with(_STEP_MARK, span, _KEPT_STEPS))
            self._steps.extend(filter(None, steps))
        if _STATS_MARK not in span:
            return
        if reader.is_quiet and not stats.could_show_pressure(span):
            self._unread_stats.extend(text for _, text in stats.last_lines_with(_STATS_MARK, span, KEPT_STATS))
            reader.on_work(None, proves_running=True)
        else:
            self._catch_up()
            counted_to = 0
            for offset, text in stats.last_lines_with(_STATS_MARK, span, None):
                first, counted_to = first + span.count(b"\n", counted_to, offset), offset
                self._read_stats(text, partial(self._line_again, text, first, self._source, self._time))

    def _catch_up(self) -> None:
        if self._unread_stats:
            self._reader.keep_stats([found for found in map(stats.read_stats, self._unread_stats) if found])
            self._unread_stats.clear()

    def _line_again(self, text: str, number: int, source: str, time: float | None) -> Line:
        lines = self._lines_of(text.encode(), number, EnvelopeDecoder())
        line = next((line for line in lines if run_lines.STATS_COUNTS in line.text), Line(text, number=number))
        line.source, line.read_at = source, time
        return line


def _could_be_prompt(line: Line) -> bool:
    """The rest of a request's line, after a paste broke it."""
    text = line.text
    of_an_error = tracebacks.error_name(text) or tracebacks.is_header(text) or tracebacks.frames_in(text)
    return line.bare and not (of_an_error or DIED.search(text.strip()) or lifecycle_lines.read_stop(text))
