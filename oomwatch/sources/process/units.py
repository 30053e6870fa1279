"""Which systemd unit a process belongs to."""

from oomwatch.sources.process import procfs


def is_in_unit(pid: int, unit: str) -> bool:
    """A unit's processes are in the cgroup that has its name, or below it. Any user may read that."""
    paths = (line.split(":", 2)[-1] for line in procfs.read_file(procfs.path(pid, "cgroup")).splitlines())
    return any(unit in path.split("/") for path in paths)
