"""The watcher process of `oomwatch run`. It hears of vLLM's output and exit from its parent, on standard input."""

import contextlib
import io
import json
import logging
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from oomwatch.daemon import service, slot
from oomwatch.daemon.monitor import Monitor
from oomwatch.daemon.place import Place
from oomwatch.daemon.settings import Settings
from oomwatch.records.codec import from_json
from oomwatch.records.errors import UserError
from oomwatch.records.observation import LogChunk, Member, ProcessExit, SourceState, StopRequest
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.terminal import brief
from oomwatch.store.store import Store
from oomwatch.supervisor.channel import REFUSED, SERVER_FAILED, Kind, read_messages

logger = logging.getLogger("oomwatch")

# The kubelet keeps no more of the termination log than this.
TERMINATION_LOG_BYTES = 4096
SUMMARY_DELAY_SECONDS = 5


class HeldSummary(io.StringIO):
    """A dying vLLM prints for some seconds more. Holding the diagnosis back puts it last, where people look."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []

    def write(self, text: str) -> int:
        self._held.append(text)
        timer = threading.Timer(SUMMARY_DELAY_SECONDS, self.release)
        timer.daemon = True
        timer.start()
        return len(text)

    def release(self) -> None:
        held, self._held = self._held, []
        with contextlib.suppress(OSError):
            print("".join(held), end="", file=sys.stderr, flush=True)


def main() -> int:
    service.prepare_process()
    # Its own reader: a thread that still waits on `sys.stdin` would abort the interpreter's exit.
    messages = read_messages(open(0, "rb", closefd=False))  # noqa: SIM115
    settings = from_json(Settings, json.loads(next(messages)[1]))
    summary = HeldSummary()
    try:
        return SERVER_FAILED if _watch(settings, messages, summary) else 0
    except UserError as error:
        logger.error("%s; vLLM runs unwatched", error)
        return REFUSED
    finally:
        summary.release()


def _watch(settings: Settings, messages: Iterator[tuple[Kind, bytes]], summary: HeldSummary) -> bool:
    with contextlib.ExitStack() as stack:
        store = _open_store(settings, stack)
        listener = _bind(settings, store, stack)
        place = Place(settings, listener.getsockname()[1] if listener else 0)
        notifier = stack.enter_context(service.notifying(settings, store, place, summary))
        fatal_ids: set[str] = set()

        def announce(report: PostMortem, first: bool) -> None:
            notifier.publish(report, first)
            incident = report.incident
            if incident.fatal and incident.impact.down_seconds is None:
                fatal_ids.add(incident.id)
            if incident.id in fatal_ids and settings.termination_log:
                _write_termination_log(Path(settings.termination_log), brief(incident) if incident.fatal else "")

        monitor = service.live_monitor(store, announce, place)
        stack.enter_context(service.reading(monitor, settings, SourceState("log", "up", age_seconds=0)))
        if listener:
            stack.enter_context(service.serving(monitor, listener, settings.token))
        threading.Thread(target=_listen, args=(messages, monitor, settings), name="parent", daemon=True).start()
        monitor.run()
        return monitor.server_failed


def _open_store(settings: Settings, stack: contextlib.ExitStack) -> Store:
    try:
        return stack.enter_context(slot.open_store(settings))
    except UserError as error:
        logger.warning("%s; records are kept only until vLLM ends", error)
    try:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="oomwatch-"))
    except OSError as error:
        raise UserError(f"cannot make a temporary folder for the records: {error.strerror}") from None
    return stack.enter_context(slot.open_store(replace(settings, data_dir=folder, chooses_folder=False)))


def _bind(settings: Settings, store: Store, stack: contextlib.ExitStack) -> socket.socket | None:
    try:
        return stack.enter_context(slot.listen(settings, store.data_dir)) if settings.listen else None
    except UserError as error:
        logger.warning("%s; watching goes on without the page, the API and /metrics", error)
    return None


def _listen(messages: Iterator[tuple[Kind, bytes]], monitor: Monitor, settings: Settings) -> None:
    put, now = monitor.inbox.put, monitor.clock.now
    for kind, body in messages:
        if kind is Kind.STOP_REQUESTED:
            put(StopRequest(now()))
        elif kind is Kind.EXITED:
            pid, name, status = json.loads(body)
            if settings.log:
                # The file's follower may be a poll behind.
                time.sleep(1)
            put(ProcessExit(now(), Member(pid, name, "server"), status))
            # The process source is a moment behind with the cgroup's count of OOM kills.
            time.sleep(0.3 if status else 0.1)
        elif settings.log:
            continue
        elif kind is Kind.DROPPED:
            monitor.recorder.note_dropped_output(now())
        else:
            put(LogChunk(now(), body, backlog=kind is Kind.OLD_OUTPUT))
    monitor.stop()


def _write_termination_log(path: Path, text: str) -> None:
    text = text.encode()[:TERMINATION_LOG_BYTES].decode(errors="ignore")
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        logger.warning("cannot write the termination log %s: %s", path, error.strerror)
