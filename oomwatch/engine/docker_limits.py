"""The host memory that a `docker run` gives vLLM."""

import re
from dataclasses import replace
from itertools import pairwise

from oomwatch.engine.invocation import find_invocation
from oomwatch.engine.shell import Edit, apply_edits, join_words, split_commands
from oomwatch.records.incident import Change
from oomwatch.records.units import MIB

# What Docker, Podman and Kubernetes give a container unless told otherwise.
DEFAULT_SHM_BYTES = 64 * MIB
MORE_RAM, MORE_SHM = "action:raise_host_memory", "action:raise_shm"
_OPTIONS = {MORE_RAM: ("--memory", "-m"), MORE_SHM: ("--shm-size",)}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([kmgt]?)i?b?", re.IGNORECASE)


def docker_options(argv: list[str]) -> list[tuple[str, str]]:
    """Return the options of the container that the command makes, each with the word that would be its value."""
    return [(name, value) for name, value, _ in _options(join_words(argv))]


def docker_limits(argv: list[str]) -> tuple[int | None, int | None]:
    """Return the limits of RAM and of /dev/shm. None where it is the host's own, or isn't known."""
    options = docker_options(argv)
    given = dict(options)
    ram = parse_size(given.get("--memory") or given.get("-m") or "") or None
    mounted = any("/dev/shm" in value or value.startswith("/dev:") for _, value in options)
    if not options or mounted or "--pod" in given or given.get("--ipc", "private") not in ("private", "shareable"):
        return ram, None
    return ram, (parse_size(given["--shm-size"]) or None) if "--shm-size" in given else DEFAULT_SHM_BYTES


def with_limits(script: str, changes: list[Change]) -> str:
    """Return a `docker run` with the limits that these changes raise. Any other command stays as it is."""
    options, edits = _options(script), []
    ram, shm = docker_limits([word.text for words in split_commands(script)[:1] for word in words])
    for change in changes:
        # Where the container has no limit of its own, it is the host that is too small.
        if change.to and {MORE_RAM: ram, MORE_SHM: shm}.get(change.name):
            names, size = _OPTIONS[change.name], str(change.to).replace("GiB", "g")
            places = [place for name, _, place in options if name in names]
            end = options[0][2].start - 1
            edits += [replace(place, text=f"{names[0]}={size}") for place in places[-1:]]
            edits += [] if places else [Edit(end, end, f" {names[0]}={size}")]
    return apply_edits(script, edits)


def _options(script: str) -> list[tuple[str, str, Edit]]:
    found = find_invocation(script)
    if not (found and found.image and found.container_verb and found.container_verb.text != "exec"):
        return []
    words = [word for word in found.command if found.container_verb.start < word.start <= found.image.start]
    options = []
    for word, following in pairwise([*words, found.image]):
        name, equals, value = word.text.partition("=")
        options.append(
            (name, value if equals else following.text, Edit(word.start, (word if equals else following).end, ""))
        )
    return options


def parse_size(text: str) -> int | None:
    """Return the bytes in a size such as 16g or 16GiB. As in Docker, every unit is binary."""
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " ")) if match else None
