"""The host memory that a `docker run` gives vLLM."""

import re
from itertools import pairwise

from oomwatch.engine.invocation import find_invocation
from oomwatch.engine.shell import join_words
from oomwatch.records.units import MIB

# What Docker, Podman and Kubernetes give a container unless told otherwise.
DEFAULT_SHM_BYTES = 64 * MIB
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([kmgt]?)i?b?", re.IGNORECASE)


def docker_options(argv: list[str]) -> list[tuple[str, str]]:
    """Return the options of the container that the command makes, each with the word that would be its value."""
    found = find_invocation(join_words(argv))
    if not (found and found.image and found.container_verb and found.container_verb.text != "exec"):
        return []
    words = [word.text for word in found.command if found.container_verb.start <= word.start <= found.image.start]
    return [word.partition("=")[::2] if "=" in word else (word, following) for word, following in pairwise(words)]


def docker_limits(argv: list[str]) -> tuple[int | None, int | None]:
    """Return the limits of RAM and of /dev/shm. None where it is the host's own, or isn't known."""
    options = docker_options(argv)
    given = dict(options)
    ram = parse_size(given.get("--memory") or given.get("-m") or "") or None
    mounted = any("/dev/shm" in value or value.startswith("/dev:") for _, value in options)
    if not options or mounted or "--pod" in given or given.get("--ipc", "private") not in ("private", "shareable"):
        return ram, None
    return ram, (parse_size(given["--shm-size"]) or None) if "--shm-size" in given else DEFAULT_SHM_BYTES


def parse_size(text: str) -> int | None:
    """Return the bytes in a size such as 16g or 16GiB. As in Docker, every unit is binary."""
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " ")) if match else None
