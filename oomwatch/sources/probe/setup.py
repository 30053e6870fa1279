"""Getting the probe into a vLLM, which may be in another environment or container."""

import os
from collections.abc import Mapping
from pathlib import Path

from oomwatch import probe
from oomwatch.probe.oomwatch_probe import NAME, SOCKET_VARIABLE
from oomwatch.records.errors import UserError

PLUGIN_FOLDER = Path(probe.__file__).absolute().parent


def private_address() -> str:
    """Return the address of a new socket that has no file: it needs no writable folder, and leaves nothing behind."""
    return f"@oomwatch-{os.urandom(12).hex()}"


def with_probe(env: Mapping[str, str], address: str) -> dict[str, str]:
    """Return an environment in which vLLM loads the probe, and the probe sends to `address`."""
    path = os.pathsep.join(filter(None, [str(PLUGIN_FOLDER), env.get("PYTHONPATH")]))
    return {**env, "PYTHONPATH": path, SOCKET_VARIABLE: address}


def copy_plugin(folder: Path) -> None:
    """Every user may read the copy, whatever the umask: vLLM may run as another."""
    umask = os.umask(0o022)
    try:
        for source in PLUGIN_FOLDER.glob(f"{NAME}*/*"):
            if source.is_file():
                copy = folder / source.relative_to(PLUGIN_FOLDER)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(source.read_bytes())
    except OSError as error:
        raise UserError(f"cannot copy the probe to {folder}: {error.strerror}") from None
    finally:
        os.umask(umask)
