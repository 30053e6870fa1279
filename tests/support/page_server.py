"""The real store and HTTP server, showing records that a test chooses."""

import dataclasses
from contextlib import contextmanager

from oomwatch.records.batch import Batch
from oomwatch.server.app import create_app
from oomwatch.server.listener import HttpServer, bind
from oomwatch.store.store import Store
from tests.support import reports


class PageServer:
    def __init__(self, store, token):
        self.store, self.current, self._token = store, reports.snapshot(), token
        self._address = "127.0.0.1:0"

    def snapshot(self):
        return self.current

    def record(self, report):
        timeline = report.timeline or reports.Timeline(0, 0)
        self.store.write(
            Batch(timeline.samples, timeline.phases, timeline.peaks, timeline.steps, timeline.traces, [report])
        )

    def advance(self, seconds, **changes):
        self.current = dataclasses.replace(self.current, time=self.current.time + seconds, **changes)

    def start(self):
        """On the same port again, after `stop`."""
        sock = bind(self._address)
        self._address = f"127.0.0.1:{sock.getsockname()[1]}"
        self.url = f"http://{self._address}"
        self._server = HttpServer(create_app(self, self._token), sock)
        self._server.start()

    def stop(self):
        self._server.stop()


@contextmanager
def page_server(data_dir, token=None):
    with Store.open(data_dir) as store:
        server = PageServer(store, token)
        server.start()
        try:
            yield server
        finally:
            server.stop()
