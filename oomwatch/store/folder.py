"""The data folder: who may write in it, and the report files that it holds."""

import errno
import fcntl
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from oomwatch.records.errors import UserError

REPORTS = "reports"
_OWN_FILE = re.compile(r"\.?(?P<id>[\w-]+)\.(html|md|json)(\.part)?")


class FolderInUse(UserError):
    pass


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "oomwatch"


def unless_default(data_dir: Path) -> str | None:
    """Return the folder as a command must name it from any directory, or None if it needn't be named."""
    return None if data_dir.absolute() == default_data_dir() else str(data_dir.absolute())


def make(data_dir: Path) -> None:
    """A new folder is its owner's alone. One that exists, such as a mounted volume, keeps its mode."""
    data_dir.mkdir(0o700, parents=True, exist_ok=True)


def lock(data_dir: Path) -> int:
    """Make the folder and hold it for as long as the returned descriptor is open. A full disk allows both."""
    try:
        make(data_dir)
        if not os.access(data_dir, os.W_OK | os.X_OK, effective_ids=True):
            code = errno.EROFS if os.statvfs(data_dir).f_flag & os.ST_RDONLY else errno.EACCES
            raise OSError(code, os.strerror(code))
        try:
            return _locked(os.open(data_dir, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # NFS locks only what is open for writing.
            return _locked(os.open(data_dir / "lock", os.O_RDWR | os.O_CREAT, 0o644))
    except BlockingIOError:
        raise FolderInUse(
            f"another oomwatch is using {data_dir}; stop it, or give this one its own --data-dir"
        ) from None
    except OSError as error:
        reason = "Not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"cannot write to the data folder {data_dir}: {reason}; choose another with --data-dir"
        ) from None


def _locked(descriptor: int) -> int:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def accepts_writes(data_dir: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=data_dir, buffering=0) as probe:
            return bool(probe.write(b"0"))
    except OSError:
        return False


def file_size(path: Path | str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def report_file(data_dir: Path, id_: str, extension: str) -> Path:
    return data_dir / REPORTS / f"{re.sub(r'[^A-Za-z0-9_-]', '_', id_)[:100] or '_'}.{extension}"


def write_report_file(data_dir: Path, id_: str, extension: str, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. Raises OSError."""
    path = report_file(data_dir, id_, extension)
    part = path.with_name(f".{path.name}.part")
    path.parent.mkdir(exist_ok=True)
    try:
        with open(part, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(part, path)
    except OSError:
        with suppress(OSError):
            part.unlink()
        raise


def trim_report_files(data_dir: Path, limit: int) -> int:
    """Remove whole reports, oldest first, until the rest fit; the newest stays. Returns what they take."""
    by_id: dict[str, list[tuple[int, int, str]]] = {}
    with suppress(OSError), os.scandir(data_dir / REPORTS) as entries:
        for entry in entries:
            if (name := _OWN_FILE.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                status = entry.stat()
                size = max(status.st_size, status.st_blocks * 512)
                by_id.setdefault(name["id"], []).append((status.st_mtime_ns, size, entry.path))
    total = sum(size for files in by_id.values() for _, size, _ in files)
    for files in sorted(by_id.values(), key=max)[:-1]:
        if total <= limit:
            break
        for _, size, path in files:
            with suppress(OSError):
                os.unlink(path)
                total -= size
    return total
