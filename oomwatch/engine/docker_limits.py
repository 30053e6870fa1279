"""The host memory that a `docker run` gives vLLM."""

import math
import re
import shlex
from dataclasses import replace
from itertools import pairwise

from oomwatch.engine.invocation import find_invocation
from oomwatch.engine.shell import Edit, apply_edits, join_words, split_commands
from oomwatch.records.incident import Change
from oomwatch.records.units import GIB, MIB

# What Docker, Podman and Kubernetes give a container unless told otherwise.
DEFAULT_SHM_BYTES = 64 * MIB
MORE_RAM, MORE_SHM = "action:raise_host_memory", "action:raise_shm"
_TMPFS = re.compile(r"/dev/shm/?:(?:[^,]*,)*size=(\w+)")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([kmgt]?)i?b?", re.IGNORECASE)


def docker_options(argv: list[str]) -> list[tuple[str, str]]:
    """Return the options of the container that the command makes, each with the word that would be its value."""
    return [(name, value) for name, value, _ in _options(join_words(argv))]


def docker_limits(argv: list[str]) -> tuple[int | None, int | None]:
    """Return the limits of RAM and of /dev/shm. None where it is the host's own, or isn't known."""
    options = docker_options(argv)
    given = dict(options)
    ram = parse_size(given.get("--memory", "")) or None
    if tmpfs := next(filter(None, (_TMPFS.match(value) for name, value in options if name == "--tmpfs")), None):
        return ram, parse_size(tmpfs[1]) or None
    mounted = any("/dev/shm" in value or value.startswith("/dev:") for _, value in options)
    if not options or mounted or "--pod" in given or given.get("--ipc", "private") not in ("private", "shareable"):
        return ram, None
    return ram, (parse_size(given["--shm-size"]) or None) if "--shm-size" in given else DEFAULT_SHM_BYTES


def with_limits(script: str, changes: list[Change], gpus: int | None) -> str:
    """Return a `docker run` with the limits that these changes raise, and at least so many GPUs.

    Any other command stays as it is.
    """
    options = _options(script)
    given, wanted = {name: value for name, value, _ in options}, {}
    ram, shm = docker_limits([word.text for words in split_commands(script)[:1] for word in words])
    sizes = {change.name: str(change.to).replace("GiB", "g") for change in changes if change.to}
    # Where the container has no limit of its own, it is the host that is too small.
    if ram and MORE_RAM in sizes:
        wanted["--memory"] = sizes[MORE_RAM]
        # This is RAM and swap together, and Docker refuses less than the RAM.
        if both := parse_size(given.get("--memory-swap", "")):
            wanted["--memory-swap"] = f"{math.ceil(((parse_size(sizes[MORE_RAM]) or 0) + both - ram) / GIB)}g"
    edits = []
    if shm and MORE_SHM in sizes:
        mounts = [(place, found) for name, value, place in options if (found := _TMPFS.match(value))]
        for place, found in mounts:
            value = found.string[: found.start(1)] + sizes[MORE_SHM] + found.string[found.end(1) :]
            edits.append(replace(place, text=shlex.quote(f"--tmpfs={value}")))
        wanted |= {} if mounts else {"--shm-size": sizes[MORE_SHM]}
    if gpus and _gpus_given(given.get("--gpus", "all")) < gpus:
        wanted["--gpus"] = str(gpus)
    for option, value in wanted.items():
        end = options[0][2].start - 1
        places = [place for name, _, place in options if name == option] or [Edit(end, end, " ")]
        edits.append(replace(places[-1], text=f"{places[-1].text}{option}={value}"))
    return apply_edits(script, edits)


def _gpus_given(value: str) -> float:
    """Return infinity for all of them, and where a variable decides."""
    if listed := re.fullmatch(r'"?device=([\w,-]+)"?', value):
        return listed[1].count(",") + 1 if listed[1] != "all" else math.inf
    return int(value) if re.fullmatch("[0-9]{1,4}", value) else math.inf


def _options(script: str) -> list[tuple[str, str, Edit]]:
    found = find_invocation(script)
    if not (found and found.image and found.container_verb and found.container_verb.text != "exec"):
        return []
    words = [word for word in found.command if found.container_verb.start < word.start <= found.image.start]
    options = []
    for word, following in pairwise([*words, found.image]):
        name, equals, value = word.text.partition("=")
        if re.fullmatch(r"-m([0-9].*)?", name):
            name, equals, value = "--memory", equals or name[2:], value or name[2:]
        end = (word if equals else following).end
        options.append((name, value if equals else following.text, Edit(word.start, end, "")))
    return options


def parse_size(text: str) -> int | None:
    """Return the bytes in a size such as 16g or 16GiB. As in Docker, every unit is binary."""
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " ")) if match else None
