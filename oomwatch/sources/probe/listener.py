"""The socket that the workers connect to."""

import errno
import os
import socket
from pathlib import Path

from oomwatch.probe.oomwatch_probe.link import new_socket, socket_name
from oomwatch.sources.source import Unavailable


def is_private(address: str) -> bool:
    """Whether it has no file, and so no folder that decides who may connect."""
    return address.startswith("@")


def listen(address: str) -> socket.socket:
    listener = new_socket()
    try:
        if not is_private(address):
            Path(address).parent.mkdir(parents=True, exist_ok=True)
            _remove_if_stale(address)
        with socket_name(address) as name:
            listener.bind(name)
        listener.listen()
        if not is_private(address):
            # vLLM may run as any user.
            os.chmod(address, 0o666)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(f"{address} is in use", "Give each daemon a --probe-socket of its own.") from None
        remedy = "Give --probe-socket a short file name, in a folder that oomwatch may write to."
        raise Unavailable(f"cannot listen at {address}: {error.strerror or error}", remedy) from None
    return listener


def _remove_if_stale(path: str) -> None:
    """A daemon that has ended leaves its socket's file."""
    if Path(path).is_socket():
        with new_socket() as trial, socket_name(path) as name:
            if trial.connect_ex(name) == errno.ECONNREFUSED:
                os.unlink(path)
