import socket
import subprocess

import pytest

from oomwatch.records.errors import UserError
from oomwatch.rehearsal.server import Server


def test_nothing_is_sent_to_a_port_that_another_process_holds():
    with socket.create_server(("127.0.0.1", 0)) as stranger, subprocess.Popen("cat", stdin=subprocess.PIPE) as keeper:
        port = stranger.getsockname()[1]
        with pytest.raises(UserError, match=f"another process has taken port {port}"):
            Server(keeper, port, port, "key").is_healthy()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
