"""A folder and a port for a daemon that shares its machine with others, where its options name none."""

import hashlib
import json
import logging
import os
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from oomwatch.daemon.settings import Settings
from oomwatch.engine.command import parse_command
from oomwatch.engine.redaction import redact_argv
from oomwatch.records.errors import UserError
from oomwatch.records.units import MIB
from oomwatch.server.listener import bind
from oomwatch.sources.address import address_of, parse_url
from oomwatch.sources.process.discovery import CONTAINER_CLIENTS
from oomwatch.sources.vllm_config import with_config_file
from oomwatch.store import slots
from oomwatch.store.folder import FolderInUse
from oomwatch.store.store import Store

logger = logging.getLogger(__name__)


def open_store(settings: Settings) -> Store:
    """Return the store of the first free folder. Its lock decides between two daemons that start together."""
    if not settings.chooses_folder:
        return _open(Path(settings.data_dir), settings)
    server = identify(settings)
    for folder, owner in slots.folders_for(server.server, time.time()):
        with suppress(FolderInUse):
            store = _open(folder, settings)
            before = slots.read_slot(folder)
            slots.write_slot(folder, replace(server, server=owner, port=_port_of(before)))
            if folder != Path(settings.data_dir):
                logger.info("several servers run on this machine; the records of this one are in %s", folder)
            return store
    raise UserError(f"all {slots.MOST_SLOTS} data folders are other servers'; give this one its own --data-dir")


def listen(settings: Settings, folder: Path) -> socket.socket:
    """Bind the port, and note it in the folder, whose lock we hold."""
    if not (settings.chooses_port or settings.chooses_folder):
        return bind(settings.listen)
    noted = slots.read_slot(folder)
    remembered = _port_of(noted)
    listener = _bind_free(settings, folder, remembered) if settings.chooses_port else bind(settings.listen)
    port = listener.getsockname()[1]
    slot = noted if noted and settings.chooses_folder else identify(settings)
    address = f"{settings.listen.rpartition(':')[0]}:{port}"
    slots.write_slot(folder, replace(slot, address=address, port=port if settings.chooses_port else remembered))
    return listener


def identify(settings: Settings) -> slots.Slot:
    """A server is known by its address, which a fix leaves as it is. A command that hides it is known as a whole."""
    launch = parse_command(redact_argv(settings.command))
    with suppress(UserError):
        launch = launch and with_config_file(launch)
    programs = [os.path.basename(word) for word in settings.command]
    where = parse_url(settings.vllm_url) if settings.vllm_url else None
    # A container's own port is not the one that it has on this machine, and a shell may have yet to fill the port in.
    in_container = any(program in CONTAINER_CLIENTS for program in programs)
    if launch and not (where or in_container) and launch.flags.get("--port", "0").isdecimal():
        where = address_of(launch.flags)
    label = settings.unit or (launch and launch.model) or "".join(programs[:1])
    if where:
        server, label = where.unix_socket or str(where.port), f"{label} at {where}"
    else:
        # It may hold secrets.
        whole = [settings.command, os.path.realpath("/proc/self/cwd"), os.environ.get("CUDA_VISIBLE_DEVICES")]
        server = hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:16]
    retention = settings.retention_days * 86400
    return slots.Slot(server, label, host=socket.gethostname(), pid=os.getpid(), retention_seconds=retention)


def _port_of(slot: slots.Slot | None) -> int | None:
    return slot.port if slot and slot.is_here else None


def _open(folder: Path, settings: Settings) -> Store:
    return Store.open(folder, settings.retention_days * 86400, settings.retention_mib * MIB)


def _bind_free(settings: Settings, folder: Path, remembered: int | None) -> socket.socket:
    host, _, first = settings.listen.rpartition(":")
    ports, known = range(int(first), int(first) + slots.MOST_SLOTS), slots.known_slots()
    # The servers of another machine hold no port of this one.
    folders = [each for each in slots.slot_folders() if each == folder or known.get(each, slots.Slot()).is_here]
    # A unit leaves the default port to the plain service.
    usual = ports[folders.index(folder)] if folder in folders else ports[1 if settings.unit else 0]
    wanted = usual if folder == folders[0] else remembered or usual
    others = {_port_of(slot) for other, slot in slots.kept_slots(time.time()).items() if other != folder}
    for port in (wanted, *(port for port in ports[1:] if port not in others)):
        with suppress(UserError):
            listener = bind(f"{host}:{port}")
            if port != wanted:
                logger.info("port %d is in use, so this daemon takes port %d", wanted, port)
            return listener
    return bind(f"{host}:{wanted}")
