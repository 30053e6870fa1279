"""What the probe sends from vLLM's workers, each on its own connection."""

import os
import selectors
import socket
import struct
import time
from dataclasses import dataclass, replace

from oomwatch.probe.oomwatch_probe import ANY_VERSION_VARIABLE, NAME, SOCKET_VARIABLE
from oomwatch.probe.oomwatch_probe.reporter import STATE_SECONDS
from oomwatch.records.vocabulary import SourceName
from oomwatch.sources.probe.listener import is_private, listen
from oomwatch.sources.probe.messages import LONGEST_BYTES, Loading, TurnedOff, read_message
from oomwatch.sources.process import procfs
from oomwatch.sources.process.ancestry import is_ray, lineage, server_in
from oomwatch.sources.source import Clock, Emit, Unavailable
from oomwatch.sources.target import Target

MOST_WORKERS = 128
# Together these bound the work that a flood can cause. A worker sends two or three messages a second.
MOST_MESSAGES_A_POLL, PAUSE_SECONDS = 4, 0.05
# One missed message may be a busy worker's.
SILENT_SECONDS = 3 * STATE_SECONDS
# The probe tries to connect twice a second.
CONNECT_SECONDS = 3
_CREDENTIALS = struct.Struct("iII")


@dataclass(slots=True)
class Peer:
    heard: float
    # It and its ancestors, as (pid, start), where they show which server it belongs to.
    family: set[tuple[int, int]]
    measuring: bool = False
    trouble: Unavailable | None = None


class ProbeSource:
    name: SourceName = "probe"
    deadline_seconds = 3.0

    def __init__(self, address: str, target: Target, clock: Clock) -> None:
        self._address, self._target, self._clock = address, target, clock
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._peers: dict[socket.socket, Peer] = {}
        # The last server that was watched, as (pid, start).
        self._server: tuple[int, int] | None = None
        # The state while no worker is connected, once one has been. A probe that can't attach says why, and leaves.
        self._parting: Unavailable | None = None
        # Since when vLLM has served without any worker's probe.
        self._missed_since: float | None = None

    def poll(self, emit: Emit) -> float:
        self._listen()
        self._follow_server()
        self._accept()
        for connection, peer in list(self._peers.items()):
            if not self._read(connection, peer, emit):
                ended = Unavailable("vLLM's workers have ended", state="waiting") if peer.measuring else None
                self._parting = peer.trouble or ended or self._parting
                self._close(connection)
        self._judge()
        return 1

    def wait(self, seconds: float) -> None:
        time.sleep(PAUSE_SECONDS)
        self._selector.select(seconds)

    def _listen(self) -> None:
        if self._listener and not (is_private(self._address) or os.path.exists(self._address)):
            self._close(self._listener)
            self._listener = None
        if self._listener is None:
            self._listener = listen(self._address)
            self._selector.register(self._listener, selectors.EVENT_READ)

    def _follow_server(self) -> None:
        server = self._target.server
        if server and (server.pid, server.start) != self._server:
            if self._server:
                self._parting = None
            self._server = (server.pid, server.start)

    def _accept(self) -> None:
        assert self._listener
        for _ in range(MOST_WORKERS):
            try:
                connection = self._listener.accept()[0]
            except BlockingIOError:
                return
            pid, user = _pid_and_user(connection)
            line = lineage(pid)
            server = server_in(line)
            # Anyone can reach a private socket, so another user's process must be the watched server's.
            other_user = is_private(self._address) and user not in (0, os.geteuid())
            family = {entry.key for entry in line} if other_user or (server and not is_ray(server)) else set()
            if len(self._peers) >= MOST_WORKERS or (other_user and self._server not in family):
                connection.close()
                continue
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._peers[connection] = Peer(self._clock(), family)

    def _close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._peers.pop(connection, None)
        connection.close()

    def _is_ours(self, peer: Peer) -> bool:
        """Two servers may have been given one socket."""
        return not (peer.family and self._server) or self._server in peer.family

    def _read(self, connection: socket.socket, peer: Peer, emit: Emit) -> bool:
        """Return whether the connection is to be kept."""
        for _ in range(MOST_MESSAGES_A_POLL):
            try:
                data = connection.recv(LONGEST_BYTES)
            except BlockingIOError:
                if peer.measuring and self._clock() - peer.heard >= SILENT_SECONDS:
                    peer.trouble = Unavailable(
                        "a worker's probe has fallen silent", "See if the worker is stopped or stuck."
                    )
                return True
            except OSError:
                return False
            if not data:
                return False
            peer.heard = self._clock()
            if self._is_ours(peer):
                self._take(data, peer, emit)
        return True

    def _take(self, data: bytes, peer: Peer, emit: Emit) -> None:
        try:
            message = read_message(data, peer.heard)
        except ValueError:
            remedy = "Copy the probe again with this release's `oomwatch install-probe`, and restart vLLM."
            peer.trouble = Unavailable("a worker's message can't be read", remedy)
            return
        peer.measuring = not isinstance(message, Loading | TurnedOff)
        peer.trouble = None
        if isinstance(message, TurnedOff):
            remedy = (
                "vLLM is not affected. For a newer vLLM, upgrade oomwatch. To try the probe on a version that it "
                f"doesn't know, give vLLM {ANY_VERSION_VARIABLE}=1."
            )
            peer.trouble = Unavailable(f"the probe turned itself off: {message.reason}", remedy)
        elif not isinstance(message, Loading):
            emit(message)

    def _judge(self) -> None:
        """Raise unless steps are being measured."""
        peers = list(filter(self._is_ours, self._peers.values()))
        if peers or not self._target.answering:
            self._missed_since = None
        if trouble := next((peer.trouble for peer in peers if peer.trouble), None if peers else self._parting):
            raise replace(trouble)
        if any(peer.measuring for peer in peers):
            return
        if peers:
            raise Unavailable("vLLM is still starting", state="waiting")
        raise self._why_no_worker()

    def _why_no_worker(self) -> Unavailable:
        server, now = self._target.server, self._clock()
        allowed = procfs.environment(server.pid).get("VLLM_PLUGINS") if server else None
        if allowed is not None and NAME not in allowed.split(","):
            return Unavailable("VLLM_PLUGINS hides the probe", f"Add {NAME} to that list, with no space before it.")
        if self._target.answering and self._missed_since is None:
            self._missed_since = now
        if self._missed_since is None or now - self._missed_since < CONNECT_SECONDS:
            return Unavailable("no worker has connected", state="waiting")
        remedy = (
            f"Check that vLLM's workers get {SOCKET_VARIABLE}, that they can reach that socket, and that the probe's "
            "folder is on their PYTHONPATH. A script must add to PYTHONPATH, and not replace it."
        )
        return Unavailable("vLLM serves, but no worker has connected", remedy)


def _pid_and_user(connection: socket.socket) -> tuple[int, int]:
    """The PID is 0 for a process outside our namespace."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user
