import contextlib
import sys

import pytest

from oomwatch.probe.oomwatch_probe import SOCKET_VARIABLE, hooks, meter, reporter
from oomwatch.sources.probe.listener import listen
from oomwatch.sources.probe.messages import LONGEST_BYTES, read_message
from oomwatch.sources.probe.setup import private_address
from tests.support import stand_in_worker as stand_in


class Probed(contextlib.ExitStack):
    """A stand-in worker with the probe, and the daemon's end of the socket. The test moves the clock and the sender."""

    def __init__(self, release, monkeypatch):
        super().__init__()
        self.now, self.address, self.raw, self.reporter = 1000.0, private_address(), [], None
        self.torch, self.scheduler = stand_in.Torch(lambda: self.now), stand_in.Scheduler(release)
        self.worker = stand_in.Worker(release, self.torch)
        modules, self.wrapper_class = stand_in.modules(release, self.torch)
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        for clock in ("time.monotonic", f"{meter.__name__}.monotonic", f"{reporter.__name__}.monotonic"):
            monkeypatch.setattr(clock, lambda: self.now)
        monkeypatch.setattr(reporter.Reporter, "start", lambda started: setattr(self, "reporter", started))
        monkeypatch.setenv(SOCKET_VARIABLE, self.address)
        self.start_daemon()

    def start_daemon(self):
        self._listener, self._connections = self.enter_context(listen(self.address)), []

    def stop_daemon(self):
        for each in (self._listener, *self._connections):
            each.close()

    def init_device(self):
        hooks.install()
        self.wrapper_class(self.worker).init_device()
        return self

    def start(self):
        stand_in.warm_up(self.init_device().worker)
        return self

    def step(self, *new, seconds=0.01, wait=True, **others):
        self.worker.model_runner.gpu_seconds = seconds
        result = self.worker.take_step(self.scheduler.step(*new, **others))
        self.now += seconds if wait else 0
        return result

    def flush(self):
        self.reporter.safely(self.reporter.flush)

    def received(self, kind=object):
        """What has arrived since the last call."""
        with contextlib.suppress(BlockingIOError):
            self._connections.append(self.enter_context(self._listener.accept()[0]))
        known = len(self.raw)
        for connection in self._connections:
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while data := connection.recv(LONGEST_BYTES):
                    self.raw.append(data)
        return [each for data in self.raw[known:] if isinstance(each := read_message(data, self.now), kind)]

    def go_idle(self, kind):
        """The engine's empty step, and the sender's next turn."""
        self.step()
        self.flush()
        return self.received(kind)


@pytest.fixture(params=stand_in.RELEASES)
def unstarted(request, monkeypatch):
    with Probed(request.param, monkeypatch) as probed:
        yield probed
        if probed.reporter:
            probed.reporter.close()


@pytest.fixture
def probed(unstarted):
    return unstarted.start()
