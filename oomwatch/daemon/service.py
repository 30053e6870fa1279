"""Putting a daemon together from its settings, and taking it apart again."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from oomwatch.daemon import heap
from oomwatch.daemon.clock import SteadyClock
from oomwatch.daemon.monitor import Monitor
from oomwatch.daemon.place import Place
from oomwatch.daemon.recorder import Announce
from oomwatch.daemon.settings import Settings
from oomwatch.daemon.slot import listen, open_store
from oomwatch.notify.notifier import Notifier
from oomwatch.notify.webhook import webhook
from oomwatch.records.batch import Batch
from oomwatch.records.observation import SourceState
from oomwatch.records.vocabulary import Provenance
from oomwatch.server.app import create_app
from oomwatch.server.listener import HttpServer, is_loopback
from oomwatch.sources.local import local_runners
from oomwatch.sources.log_choice import LogSource, is_empty_file
from oomwatch.sources.log_pipe import LogPipeSource
from oomwatch.sources.log_position import Position
from oomwatch.sources.log_writers import Journal
from oomwatch.sources.runner import SourceRunner
from oomwatch.sources.source import Source
from oomwatch.store.store import Store

logger = logging.getLogger(__name__)

NO_LOG = SourceState(
    "log",
    "off",
    "no log was named, and only the log tells of a failed allocation",
    "Pass --log FILE, --unit NAME or --kubernetes-container NAME, or start vLLM with `oomwatch run`.",
)
NO_PROBE = SourceState(
    "probe",
    "off",
    "the probe wasn't asked for, and only the probe sees each step",
    "Start vLLM with `oomwatch run --probe`, or pass --probe-socket PATH.",
)


def prepare_process() -> None:
    heap.share_one_arena()
    logging.basicConfig(format="oomwatch: %(message)s", level=logging.WARNING)
    logging.getLogger("oomwatch").setLevel(logging.INFO)
    # Otherwise logging would complain of a closed standard error, on standard error.
    logging.raiseExceptions = False


def notifying(
    settings: Settings, store: Store, place: Place, err: TextIO | None = None, lines: bool = True
) -> closing[Notifier]:
    receivers = [webhook(settings.webhook_url, settings.webhook_format)] if settings.webhook_url else []
    if place.pod and settings.kubernetes_events:
        from oomwatch.daemon.pod_events import pod_events

        receivers.append(pod_events(place.pod))
    notifier = Notifier(
        store,
        public_url=place.public_url,
        receivers=receivers,
        # An incident's JSON line is for log collectors. In a terminal it would bury the diagnosis.
        out=sys.stdout if lines and not os.isatty(1) else None,
        err=err or sys.stderr,
    )
    return closing(notifier)


@contextmanager
def serving(monitor: Monitor, listener: socket.socket, token: str | None) -> Iterator[None]:
    server = HttpServer(create_app(monitor, token), listener)
    server.start()
    logger.info("the live page is at %s", address_of(listener))
    if not token and not is_loopback(listener):
        logger.warning("warning: listening beyond loopback without --token: anyone who reaches it can read the reports")
    # What start-up built stays for good; the collector need not walk it again.
    gc.collect()
    gc.freeze()
    heap.return_free_memory()
    try:
        yield
    finally:
        server.stop()


@contextmanager
def reading(monitor: Monitor, settings: Settings, log_state: SourceState = NO_LOG) -> Iterator[None]:
    """`log_state` is shown where the settings name no log."""
    clock, emit = monitor.clock.now, monitor.inbox.put
    runners = local_runners(
        vllm_url=settings.vllm_url,
        pid=settings.pid,
        gpus=settings.gpus,
        clock=clock,
        emit=emit,
        command=settings.command,
        probe_socket=settings.probe_socket,
        unit=settings.unit,
    )
    runners += [SourceRunner(source, emit, clock) for source in _log_sources(settings, monitor)]
    fixed = [state for state in (log_state, NO_PROBE) if all(runner.source.name != state.source for runner in runners)]
    monitor.source_states = lambda: [runner.state() for runner in runners] + fixed
    for runner in runners:
        runner.start()
    try:
        yield
    finally:
        for runner in runners:
            runner.stop()


def live_monitor(store: Store, announce: Announce, place: Place) -> Monitor:
    """Return a monitor. On the simulated GPU, which sets GPUSIM_LEDGER, it marks every record as simulated."""
    provenance: Provenance = "simulated" if "GPUSIM_LEDGER" in os.environ else "real"
    return Monitor(store, announce, SteadyClock(), place, provenance=provenance)


def watch(settings: Settings) -> None:
    prepare_process()
    with open_store(settings) as store, listen(settings, store.data_dir) as listener:
        place = Place(settings, listener.getsockname()[1])
        with notifying(settings, store, place) as notifier:
            monitor = live_monitor(store, notifier.publish, place)
            stop_on_signals(monitor)
            with reading(monitor, settings), serving(monitor, listener, settings.token):
                monitor.run()


def stop_on_signals(monitor: Monitor) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: monitor.stop())


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _log_sources(settings: Settings, monitor: Monitor) -> list[Source]:
    cursor, clock = monitor.memos.log_cursor, monitor.clock.now
    sources: list[Source] = []
    if settings.log:
        sources.append(LogSource(settings.log, cursor, clock, monitor.recorder.note_dropped_output))
    elif settings.unit:
        sources.append(LogPipeSource(Journal(settings.unit), cursor, clock, monitor.recorder.note_dropped_output))
    if settings.log and cursor is None and is_empty_file(settings.log):
        # The log is empty, so all of it will be new. If this daemon is killed, the next one must read it whole.
        monitor.store.write(Batch(memos={"log_cursor": Position().cursor}))
    if pod := monitor.place.pod:
        sources += [source for source in pod.sources(cursor, clock) if not (settings.log and source.name == "log")]
    return sources
