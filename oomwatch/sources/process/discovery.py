"""Finds the one vLLM server that is meant, among those on the machine."""

import contextlib
import functools
import os
import socket
from dataclasses import dataclass

import psutil

from oomwatch.engine.command import parse_command
from oomwatch.engine.processes import DEFAULT_PORT
from oomwatch.net.client import is_loopback
from oomwatch.records.errors import UserError
from oomwatch.sources.address import Address, address_of
from oomwatch.sources.process import procfs
from oomwatch.sources.process.ancestry import is_ray, server_in
from oomwatch.sources.process.procfs import TICKS_PER_SECOND
from oomwatch.sources.process.table import Entry, ProcessTable
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Target
from oomwatch.sources.vllm_config import with_config_file

CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "nerdctl")


@dataclass(frozen=True, slots=True)
class Candidate:
    entry: Entry
    # None for an application that embeds vLLM, or a headless server.
    address: Address | None

    @property
    def pid(self) -> int:
        return self.entry.process.pid

    @property
    def port(self) -> int | None:
        return self.address.port if self.address and not self.address.unix_socket else None


def _declared_address(key: tuple[int, int], arguments: tuple[str, ...]) -> Address | None:
    """Where a server says that it will listen. While it loads, the kernel's tables don't show its port."""
    launch = parse_command(["vllm", "serve", *arguments])
    if launch and (config := launch.flags.get("--config")):
        launch.flags["--config"] = procfs.path(key[0], f"root{config}" if config.startswith("/") else f"cwd/{config}")
        with contextlib.suppress(UserError):
            launch = with_config_file(launch)
    return address_of(launch.flags if launch else {})


class Discovery:
    def __init__(self, address: Address | None, target: Target, table: ProcessTable) -> None:
        self._address, self._target, self._table = address, target, table
        # vLLM reads its config file once, and so do we.
        self._declared_address = functools.lru_cache(maxsize=64)(_declared_address)
        # The server that was watched last, and the process given by --pid if it has exited.
        self._previous: Candidate | None = None
        self.given: Entry | None = None

    def adopt(self, server: Entry) -> Address | None:
        """Remember it, to know its successor by, and return where it listens."""
        self._previous = self._candidate(server)
        return self._previous.address

    def find(self) -> Entry | None:
        """The server, or the root of its tree. Unavailable if there are several and nothing tells which."""
        self._table.refresh_for_search()
        candidates = self._candidates()
        if self._address:
            found = self._serving(self._address, candidates)
        elif self._previous or self.given:
            found = self._successors(candidates)
        else:
            found = [each for each in candidates if procfs.shares_our_network(each.pid)]
            found = found or ([] if in_pod() else candidates)
            if len(found) > 1:
                found = [each for each in found if each.port == DEFAULT_PORT] or found
        if len(found) > 1:
            listed = ", ".join(f"PID {each.pid} on port {each.port or 'unknown'}" for each in found[:8])
            raise Unavailable(f"several vLLM servers are running: {listed}", "Choose one with --vllm-url or --pid.")
        return found[0].entry if found else self._rerun(candidates)

    def _candidate(self, entry: Entry) -> Candidate:
        if entry.arguments is None:
            return Candidate(entry, None)
        return Candidate(entry, self._declared_address(entry.process.key, tuple(entry.arguments)))

    def _candidates(self) -> list[Candidate]:
        servers: dict[int, Entry] = {}
        for entry in self._table.living():
            server = server_in(self._table.lineage(entry)) if entry.is_vllm else None
            if server and not is_ray(server) and not self._has_departed(entry):
                servers[server.process.pid] = server
        return [self._candidate(entry) for entry in sorted(servers.values(), key=lambda entry: entry.process.start)]

    def _has_departed(self, entry: Entry) -> bool:
        departure = self._target.departure
        return departure is not None and entry.process.key in departure.members

    def _serving(self, address: Address, candidates: list[Candidate]) -> list[Candidate]:
        """Those that answer at the address, or will."""
        started = self._target.answering_started
        # The start time that a server exports names its process even through a port mapping or a proxy.
        if started is not None:
            ticks = (started - psutil.boot_time()) * TICKS_PER_SECOND
            exact = [each for each in candidates if abs(each.entry.process.start - ticks) < 0.5]
            if exact := [each for each in exact if len(exact) == 1 or each.port == address.port]:
                return exact
        nearby = [each for each in candidates if procfs.shares_our_network(each.pid)]
        if nearby and _is_this_machine(address):
            sockets = procfs.listeners(nearby[0].pid, address.port)
            holders = [each for each in nearby if sockets and sockets & procfs.open_files(each.pid)]
            # Of two that ask for one port, the later will fail to get it.
            if found := holders or [each for each in nearby if each.port == address.port]:
                return found[:1]
        if is_loopback(address.host) and in_pod():
            return []
        # In another container. Until it answers, its port is all there is to go by; and if it
        # listens while the address refuses, or answers with another start time, it is not the one.
        unproven = self._target.answering and started is None
        elsewhere = [each for each in candidates if each not in nearby and each.port == address.port]
        return [
            each for each in elsewhere if started is None and bool(procfs.listeners(each.pid, address.port)) == unproven
        ]

    def _successors(self, candidates: list[Candidate]) -> list[Candidate]:
        """Without a URL: the same port, or for an application the same command line."""
        previous = self._previous
        if previous is None:
            return []
        newer = [each for each in candidates if each.entry.process.start > previous.entry.process.start]
        if previous.address is None:
            return [each for each in newer if each.entry.argv == previous.entry.argv]
        same_port = [each for each in newer if _same_port(each.address, previous.address)]
        return [each for each in same_port if procfs.shares_our_network(each.pid)] or [
            each for each in same_port if each.entry.argv == previous.entry.argv and not in_pod()
        ]

    def _rerun(self, candidates: list[Candidate]) -> Entry | None:
        """A script or application that was given by its PID and has been started again."""
        given = self.given
        if given is None or given.arguments is not None or len(given.argv) < 2:
            return None
        wanted = self._address or (self._previous.address if self._previous else None)
        for entry in self._table.living():
            is_new = entry.process.start > given.process.start and self._is_new(entry)
            if entry.argv != given.argv or not is_new or self._has_departed(entry):
                continue
            tree = {entry.process.pid, *(each.process.pid for each in self._table.descendants(entry.process))}
            inside = [each for each in candidates if each.pid in tree]
            if any(wanted and each.address and not _same_port(each.address, wanted) for each in inside):
                continue
            if inside or entry.process.parent == given.process.parent:
                return entry
        return None

    def under(self, root: Entry) -> Entry | None:
        """The server that a launcher has started. Of several, the URL tells which."""
        entries = [each for each in self._table.descendants(root.process) if not self._has_departed(each)]
        lines = [self._table.lineage(entry) for entry in entries if entry.is_vllm]
        below = {entry.process.pid for entry in entries} | {root.process.pid}
        found = {each.process.pid: each for each in map(server_in, lines) if each and each.process.pid in below}
        servers = [self._candidate(entry) for entry in found.values() if not is_ray(entry)]
        if not servers and any(each.process.name in CONTAINER_CLIENTS for each in (root, *entries)):
            # A container's processes are children of its runtime, not of the command that asked for it.
            self._table.refresh_for_search()
            servers = [each for each in self._candidates() if each.entry.process.start >= root.process.start]
            servers = self._serving(self._address, servers) if self._address else servers[: len(servers) == 1]
        if address := self._address:
            matching = [each for each in servers if each.port in (address.port, None)]
            servers = self._serving(address, servers) or matching
        elif before := self._previous.address if self._previous else None:
            servers = [each for each in servers if _same_port(each.address, before) or self._is_new(each.entry)]
        return servers[0].entry if servers else None

    def _is_new(self, entry: Entry) -> bool:
        """One that ran beside the last server is its sibling. The margin is for an exit that was noticed late."""
        departure = self._target.departure
        return departure is not None and entry.process.start > departure.ticks - 2 * TICKS_PER_SECOND


def _same_port(one: Address | None, other: Address | None) -> bool:
    return one is not None and other is not None and (one.port, one.unix_socket) == (other.port, other.unix_socket)


def in_pod() -> bool:
    """A pod's containers share one network, so a server on another is another pod's."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _is_this_machine(address: Address) -> bool:
    if is_loopback(address.host) or address.host == socket.gethostname().lower():
        return True
    with contextlib.suppress(OSError):
        return any(each.address == address.host for interface in psutil.net_if_addrs().values() for each in interface)
    return False
