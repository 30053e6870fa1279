"""Recognises vLLM's processes by their command lines and titles.

This is stricter than reading a typed command: `timeout 60 vllm serve ..` starts the server, but isn't it.
"""

import re
from collections.abc import Sequence
from posixpath import basename, dirname, normpath
from typing import Literal

from oomwatch.engine.command import parse_command

Role = Literal["server", "engine", "worker", "helper"]

DEFAULT_PORT = 8000
SERVER_NAME = "vllm serve"

_PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?", re.IGNORECASE)
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.(?:\w+\.)*(?:api_server|grpc_server)(?:\.\w+)?")
# The prefix is VLLM unless VLLM_PROCESS_NAME_PREFIX says otherwise.
_TITLE = re.compile(r"(\S+?)::(DPEngineCore|EngineCore|Worker|APIServer|DPCoordinator)(_\w+)?")
_RAY_ENGINE = re.compile(r"ray::\w{0,20}EngineCoreActor")
_SHARD = re.compile(r"_[TP]P\d")


def is_python(argv: Sequence[str]) -> bool:
    return bool(argv) and _PYTHON.fullmatch(basename(argv[0])) is not None


def is_oomwatch(argv: Sequence[str]) -> bool:
    program = _python_program(argv)[0] if is_python(argv) else "".join(argv[:1])
    return basename(program).partition(".")[0] == "oomwatch"


def server_arguments(argv: Sequence[str]) -> list[str] | None:
    """The arguments of the vLLM server that this very process is, or None."""
    program, arguments = _python_program(argv) if is_python(argv) else (argv[0] if argv else "", argv[1:])
    module = program.removesuffix(".py").replace("/", ".").rpartition("vllm.entrypoints.")
    name = module[1] + module[2]
    if basename(program) == "vllm" or name == "vllm.entrypoints.cli.main":
        if list(arguments[:1]) != ["serve"]:
            return None
        arguments = arguments[1:]
    elif not (is_python(argv) and _SERVER_MODULE.fullmatch(name)):
        return None
    return None if any(word == "-h" or word.startswith("--help") for word in arguments) else list(arguments)


def as_typed(argv: list[str], given: Sequence[str] = (), path: str | None = None) -> list[str]:
    """Return a server's command as it was typed. `given` is the command that started it, and `path` its PATH.

    The kernel puts a script's interpreter in front of it, and the shell has looked up the script's folder.
    """
    own, outer = parse_command(argv), parse_command(list(given))
    if own and outer and (own.model, own.flags) == (outer.model, outer.flags):
        return list(given)
    if not is_python(argv) or basename("".join(argv[1:2])) != "vllm":
        return argv
    on_path = path is None or dirname(argv[1]) in map(normpath, path.split(":"))
    return ["vllm" if on_path else argv[1], *argv[2:]]


def titled_role(argv: Sequence[str]) -> Role | None:
    """The role that a title gives (0.10.1+, and Ray's actors). None without one."""
    title = argv[0].strip() if argv else ""
    if title.startswith("ray::RayWorker"):
        return "worker"
    if _RAY_ENGINE.match(title):
        return "engine"
    match = _TITLE.fullmatch(title)
    if match is None or match[1] == "ray":
        return "helper" if title.startswith("VLLM::") else None
    # 0.10.1's workers add their shard to the title that they inherit.
    if match[2] == "Worker" or _SHARD.search(match[3] or ""):
        return "worker"
    return "engine" if match[2].endswith("EngineCore") else "helper"


def is_spawned(argv: Sequence[str]) -> bool:
    """A child of Python's multiprocessing, as engines and workers are until they get a title."""
    return is_python(argv) and any(word.startswith("--multiprocessing-fork") for word in argv)


def display_name(argv: Sequence[str], short_name: str) -> str:
    """A name without arguments, which may hold secrets: 'VLLM::Worker_TP0', 'python train.py', 'Xorg'."""
    if server_arguments(argv) is not None:
        return SERVER_NAME
    if is_python(argv):
        return f"{basename(argv[0])} {basename(_python_program(argv)[0])}".strip()[:80]
    words = argv[0].split() if argv else []
    return (basename(words[0]) if words else short_name)[:80] or short_name


def _python_program(argv: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The script or module that an interpreter runs, and its arguments. No name for `-c`."""
    index = 1
    while index < len(argv) and argv[index].startswith("-"):
        option = argv[index]
        if module := re.fullmatch(r"-[BEIOPSbdqsuv]*m(.*)", option):
            if module[1]:
                return module[1], argv[index + 1 :]
            index += 1
            break
        if re.match(r"-[BEIOPSbdqsuv]*c", option):
            return "", []
        index += 2 if option in ("-W", "-X") else 1
    return (argv[index], argv[index + 1 :]) if index < len(argv) else ("", [])
