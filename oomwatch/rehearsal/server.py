"""The life of one private server under `oomwatch run`: its start, what its daemon sees, and its end."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from oomwatch.engine.private_start import HEALTH_ROUTE, address_flags, private_environment
from oomwatch.net.client import Client, NoAnswer, is_loopback, read_body
from oomwatch.records.codec import from_json
from oomwatch.records.errors import UserError
from oomwatch.records.snapshot import Snapshot
from oomwatch.records.units import MIB

LOG_NAME = "vllm.log"
# One for all starts, because vLLM names its compile cache after its variables.
_KEY = secrets.token_hex(16)
_ANSWER_SECONDS, _ANSWER_BYTES = 30, 4 * MIB


@dataclass(frozen=True, slots=True)
class Server:
    keeper: "subprocess.Popen[bytes]"
    port: int
    daemon_port: int
    # For vLLM and for the daemon: other users of this machine can reach loopback too.
    key: str = field(repr=False)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def has_ended(self) -> bool:
        return self.keeper.poll() is not None

    def is_healthy(self) -> bool:
        return self._get(self.port, HEALTH_ROUTE) is not None

    def snapshot(self) -> Snapshot | None:
        body = self._get(self.daemon_port, "/api/v1/status")
        return from_json(Snapshot, json.loads(body)) if body else None

    def _get(self, port: int, route: str) -> bytes | None:
        headers = {"Authorization": f"Bearer {self.key}", "Connection": "close"}
        with contextlib.suppress(NoAnswer):
            if self._listens(port):
                with Client(f"http://127.0.0.1:{port}").open(route, _ANSWER_SECONDS, headers) as answer:
                    return read_body(answer, _ANSWER_BYTES) if answer.status == 200 else None
        return None

    def _listens(self, port: int) -> bool:
        """Return whether the server's own processes listen on the port. Any other listener is refused."""
        sockets = psutil.net_connections("tcp")
        listeners = [each for each in sockets if each.status == "LISTEN" and each.laddr and each.laddr.port == port]
        if not listeners or self.has_ended():
            return False
        own = {process.pid for process in psutil.Process(self.keeper.pid).children(recursive=True)}
        if any(each.pid and each.pid not in own and psutil.pid_exists(each.pid) for each in listeners):
            raise UserError(f"another process has taken port {port}, so nothing is sent there. Try again")
        if not all(each.laddr and is_loopback(each.laddr.ip) for each in listeners):
            raise UserError("this vLLM listens beyond loopback whatever --host says, so it was stopped")
        # An owner is unknown for another user's socket, and for one that has just closed.
        return all(each.pid in own for each in listeners)


@contextlib.contextmanager
def started(argv: list[str], environment: Mapping[str, str], folder: Path) -> Iterator[Server]:
    """Yield the server as soon as it is launched. Afterwards its processes are gone and `folder` has its records."""
    with _held_port() as port, _held_port() as daemon_port, open(folder / LOG_NAME, "wb") as log:
        options = ["--listen", f"127.0.0.1:{daemon_port}", "--vllm-url", f"http://127.0.0.1:{port}"]
        options += ["--data-dir", str(folder), "--termination-log", os.devnull, "--probe"]
        run = [*_python("oomwatch.cli"), "run", *options, "--", *argv, *address_flags(port)]
        keeper = subprocess.Popen(
            [*_python("oomwatch.rehearsal.keeper"), *run],
            env={**private_environment(environment, _KEY), "OOMWATCH_TOKEN": _KEY},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            # Ctrl-C is for the rehearsal alone, which then stops the server in order.
            start_new_session=True,
        )
        try:
            yield Server(keeper, port, daemon_port, _KEY)
        finally:
            keeper.communicate()
            if keeper.returncode:
                # The keeper itself was killed.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(keeper.pid, signal.SIGKILL)


@contextlib.contextmanager
def _held_port() -> Iterator[int]:
    """Linux gives a bound port to nobody else by chance. The server can still bind it, since this never listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _python(module: str) -> list[str]:
    """The user's working directory and PYTHONPATH are vLLM's, and must not decide what oomwatch imports."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; from {module} import main; main()"]
