"""Finds the one vLLM server that is meant, among those on the machine."""

import contextlib
import functools
import os
import socket

import psutil

from oomwatch.engine.command import parse_command
from oomwatch.engine.processes import DEFAULT_PORT
from oomwatch.engine.replica import is_headless
from oomwatch.net.client import is_loopback
from oomwatch.records.errors import UserError
from oomwatch.sources.address import Address, address_of
from oomwatch.sources.process import procfs
from oomwatch.sources.process.ancestry import is_ray, lineage, server_in
from oomwatch.sources.process.procfs import TICKS_PER_SECOND
from oomwatch.sources.process.table import Entry, ProcessTable
from oomwatch.sources.process.units import is_in_unit
from oomwatch.sources.source import Unavailable
from oomwatch.sources.target import Target
from oomwatch.sources.vllm_config import with_config_file

CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "nerdctl")
_RAY = ("raylet", "gcs_server")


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
        # The server that was watched last, and where it listened.
        self._previous: Entry | None = None
        self._previous_address: Address | None = None
        typed = parse_command(list(target.command))
        self._was_headless = typed is not None and is_headless(typed)
        # The process that --pid named.
        self.given: Entry | None = None

    def adopt(self, server: Entry) -> Address | None:
        """Remember it, to know its successor by, and return where it listens."""
        self._previous, self._previous_address = server, self._address_of(server)
        return self._previous_address

    def has_no_port(self, server: Entry | None) -> bool:
        """Whether this node works for another's API server. Between two starts, the last server tells."""
        if server and server.arguments is not None:
            self._was_headless = self._address_of(server) is None
        if self._was_headless or (server and server.arguments is not None):
            return self._was_headless
        # Ray's head also runs its store, and may yet start a server.
        ray = {each.name for each in _nearby([each for each in self._table.living() if each.name in _RAY])}
        return ray == {_RAY[0]} and not self._target.answering

    def find(self) -> Entry | None:
        """The server, or the root of its tree. Unavailable if there are several and nothing tells which."""
        self._table.refresh_for_search()
        servers = self._servers_of(self._table.living())
        unit = self._target.unit
        if unit and (found := [each for each in servers if is_in_unit(each.pid, unit)]):
            found = (self._address and self._serving(self._address, found)) or found
        elif unit and not self._address:
            return None
        elif self._address:
            # A unit's container runs outside the unit.
            found = self._serving(self._address, servers)
            if not found and (in_pod() or not _is_this_machine(self._address)):
                # No URL is a headless server's own, so it may be the leader's, or the default of every sidecar.
                found = [each for each in _nearby(servers) if each.arguments and self._address_of(each) is None]
        elif self._previous:
            found = self._successors(self._previous, servers)
        else:
            found = _nearby(servers) or ([] if in_pod() else servers)
            found = [each for each in found if self._port_of(each) == DEFAULT_PORT] or found
        if len(found) > 1:
            listed = ", ".join(f"PID {each.pid} on port {self._port_of(each) or 'unknown'}" for each in found[:8])
            raise Unavailable(f"several vLLM servers are running: {listed}", "Choose one with --vllm-url or --pid.")
        return found[0] if found else self._rerun()

    def under(self, root: Entry) -> Entry | None:
        """The server that a launcher has started. Of several, the URL tells which."""
        tree = [root, *self._table.descendants(root)]
        servers = self._servers_in(tree)
        if not servers and any(each.name in CONTAINER_CLIENTS and not self._has_departed(each) for each in tree):
            # A container's processes are children of its runtime, not of the command that asked for it.
            self._table.refresh_for_search()
            servers = [each for each in self._servers_of(self._table.living()) if each.start >= root.start]
            servers = self._serving(self._address, servers) if self._address else servers[: len(servers) == 1]
        if address := self._address:
            matching = [each for each in servers if self._port_of(each) in (address.port, None)]
            servers = self._serving(address, servers) or matching
        elif before := self._previous_address:
            servers = [each for each in servers if _same_port(self._address_of(each), before) or self._is_new(each)]
        return servers[0] if servers else None

    def _servers_of(self, entries: list[Entry]) -> list[Entry]:
        """The servers that these processes are or work for, oldest first."""
        ours = [each for each in entries if each.is_vllm and not self._has_departed(each)]
        found = (server_in(lineage(each.pid, self._table.entries.get)) for each in ours)
        servers = {each.pid: each for each in found if each and not is_ray(each)}
        return sorted(servers.values(), key=lambda each: each.start)

    def _servers_in(self, tree: list[Entry]) -> list[Entry]:
        pids = {each.pid for each in tree}
        return [each for each in self._servers_of(tree) if each.pid in pids]

    def _address_of(self, server: Entry) -> Address | None:
        """None for an application that embeds vLLM, or a headless server."""
        return None if server.arguments is None else self._declared_address(server.key, tuple(server.arguments))

    def _port_of(self, server: Entry) -> int | None:
        address = self._address_of(server)
        return address.port if address and not address.unix_socket else None

    def _serving(self, address: Address, servers: list[Entry]) -> list[Entry]:
        """Those that answer at the address, or will."""
        started = self._target.answering_started
        on_port = [each for each in servers if self._port_of(each) == address.port]
        # The start time that a server exports names its process even through a port mapping or a proxy.
        if started is not None:
            ticks = (started - psutil.boot_time()) * TICKS_PER_SECOND
            exact = [each for each in servers if abs(each.start - ticks) < 0.5]
            if exact := [each for each in exact if len(exact) == 1 or each in on_port]:
                return exact
        nearby = _nearby(servers)
        if nearby and _is_this_machine(address):
            sockets = procfs.listeners(nearby[0].pid, address.port)
            holders = [each for each in nearby if sockets and sockets & procfs.open_files(each.pid)]
            # Of two that ask for one port, the later will fail to get it.
            if found := holders or [each for each in nearby if each in on_port]:
                return found[:1]
        if started is not None or (is_loopback(address.host) and in_pod()):
            return []
        # It may be in another container, with only its port to go by. It must listen if, and only if, the URL answers.
        elsewhere = [each for each in on_port if each not in nearby]
        return [each for each in elsewhere if bool(procfs.listeners(each.pid, address.port)) == self._target.answering]

    def _successors(self, previous: Entry, servers: list[Entry]) -> list[Entry]:
        """Without a URL: the same port, or for an application the same command line."""
        newer = [each for each in servers if each.start > previous.start]
        if self._previous_address is None:
            return [each for each in newer if each.argv == previous.argv]
        same_port = [each for each in newer if _same_port(self._address_of(each), self._previous_address)]
        return _nearby(same_port) or [each for each in same_port if each.argv == previous.argv and not in_pod()]

    def _rerun(self) -> Entry | None:
        """A script or application that was given by its PID and has been started again."""
        given, wanted = self.given, self._address or self._previous_address
        if given is None or given.arguments is not None or len(given.argv) < 2:
            return None
        for entry in self._table.living():
            is_new = entry.start > given.start and self._is_new(entry)
            if entry.argv != given.argv or not is_new or self._has_departed(entry):
                continue
            addresses = [self._address_of(each) for each in self._servers_in([entry, *self._table.descendants(entry)])]
            if wanted and any(each and not _same_port(each, wanted) for each in addresses):
                continue
            if addresses or entry.parent == given.parent:
                return entry
        return None

    def _has_departed(self, entry: Entry) -> bool:
        departure = self._target.departure
        return departure is not None and entry.key in departure.members

    def _is_new(self, entry: Entry) -> bool:
        """It started after the last server's exit. The margin is for an exit that was noticed late."""
        departure = self._target.departure
        return departure is not None and entry.start > departure.ticks - 2 * TICKS_PER_SECOND


def _nearby(servers: list[Entry]) -> list[Entry]:
    return [each for each in servers if procfs.shares_our_network(each.pid)]


def _same_port(one: Address | None, other: Address) -> bool:
    return one is not None and (one.port, one.unix_socket) == (other.port, other.unix_socket)


def in_pod() -> bool:
    """A pod's containers share one network, so a server on another is another pod's."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _is_this_machine(address: Address) -> bool:
    if is_loopback(address.host) or address.host == socket.gethostname().lower():
        return True
    with contextlib.suppress(OSError):
        return any(each.address == address.host for interface in psutil.net_if_addrs().values() for each in interface)
    return False
