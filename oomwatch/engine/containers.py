"""Whether a container runs vLLM, from its image and its command.

vLLM's image also serves to download models and to send load, and a router may have vLLM in its name. So a name alone
proves nothing.
"""

import re

from oomwatch.engine.command import MAX_COMMAND_CHARACTERS, parse_container
from oomwatch.engine.container_variables import Variables, server_words
from oomwatch.engine.flag_table import LIFETIMES
from oomwatch.engine.flags import canonical, parse_int
from oomwatch.engine.invocation import COMMON_FLAGS, find_invocation
from oomwatch.engine.processes import DEFAULT_PORT
from oomwatch.engine.shell import join_words

# Their entry point is the server: vLLM's own images, and LMCache's.
_SERVER_IMAGE = re.compile(r"vllm-openai(-(rocm|cpu|xpu))?|vllm-(\w+-)?cpu-release-repo")
_WITH_VLLM = re.compile(r"vllm|llm-d-(cuda|rocm|xpu|cpu|aws)|ray-llm")
_CLIENT = re.compile(r"router|operator|proxy|gateway|exporter|download|client|bench|\bsim(ulator)?\b")
# An engine without a server, or a server in a form that `find_invocation` can't read, such as under `eval`.
_ENGINE = re.compile(
    r"\bvllm\s+(serve|run-batch|bench\s+(throughput|latency|startup))\b|\bfrom\s+vllm\s+import\b"
    r"|\s-m\s+(dynamo\.vllm|vllm\.entrypoints\.[\w.]*_server)\b"
)
# A comment, or a command that only names vLLM.
_MENTION = re.compile(r"(?<![\w$])#.*|\b(echo|printf|p?grep|pkill)\b[^;&|\n]*")
# What may start an engine, given an image with vLLM and a GPU.
_LAUNCHER = re.compile(
    r"\bray\s+start\b|(?<![\w-])[\w-]+\.(?:sh|py)\b|/entrypoint\b|\bpython[\d.]*\s+-m\s+(?!pip\b|http\.|vllm\.)[\w.]+"
)
_RAY_APPLICATION = re.compile(r"vllm|ray\.(serve|data)\.llm|\bllm_configs\b", re.IGNORECASE)
# Speech, embedding and llama.cpp servers take these as well.
_GENERIC_FLAGS = {*COMMON_FLAGS, "--model", "--revision", "--device"}
# KServe's server for Hugging Face models, which embeds vLLM.
_KSERVE_SERVER, _KSERVE_PORT = "huggingfaceserver", 8080


def starts_vllm(script: str) -> bool:
    """Whether a shell script starts a server or an engine."""
    script = script[:MAX_COMMAND_CHARACTERS]
    found = find_invocation(script)
    if found and not found.bare:
        words = [word.text for word in found.levels()[-1].command]
        if not any(map(_MENTION.fullmatch, words)):
            return not any(word == "-h" or word.startswith("--help") for word in words)
    return _ENGINE.search(_MENTION.sub("", script)) is not None


def holds_vllm(image: str) -> bool:
    """Whether the image's name or tag says so. A registry's folder doesn't: vLLM's project has other programs too."""
    return _WITH_VLLM.search(image.rpartition("/")[2].lower()) is not None and not _CLIENT.search(_image_name(image))


def runs_vllm(image: str, command: list[str], args: list[str], has_gpu: bool, has_vllm: bool) -> bool:
    """`has_vllm` says that the image is known to hold vLLM."""
    words = command + args
    if starts_vllm(join_words(words)) or is_kserve_server(image, command, args):
        return True
    if not command and _takes_server_arguments(image, args, has_gpu, has_vllm):
        return True
    if not (has_gpu and has_vllm):
        return False
    launchers = _LAUNCHER.findall(" ".join(words)[:MAX_COMMAND_CHARACTERS])
    # A program of any name that is given the server's flags.
    launchers += [" ".join(command)] if _are_server_arguments(args) else []
    return not words or any(not _CLIENT.search(each) for each in launchers)


def is_kserve_server(image: str, command: list[str], args: list[str]) -> bool:
    text = " ".join(command + args)
    is_server = (not command and _KSERVE_SERVER in _image_name(image)) or f"-m {_KSERVE_SERVER}" in text
    return is_server and re.search(r"--backend[= ]+huggingface", text) is None


def is_ray_application(text: str) -> bool:
    """Whether a Ray job's entry point, or Ray Serve's config, uses vLLM."""
    return _RAY_APPLICATION.search(text) is not None


def server_command(command: list[str], args: list[str]) -> list[str]:
    """Return the container's words, with the program in front where the image supplies it."""
    if command or starts_vllm(join_words(args)):
        return command + args
    return ["vllm", "serve", *args[args[:1] == ["serve"] :]]


def local_port(image: str, command: list[str], args: list[str], variables: Variables) -> int | None:
    """Return the port at which the server answers on loopback, if the command tells."""
    text = " ".join(command + args)
    if is_kserve_server(image, command, args):
        given = re.search(r"--http_port[= ]+([0-9]{1,5})\b", text)
        return int(given[1]) if given else _KSERVE_PORT
    launch = parse_container(server_words(server_command(command, args), variables) or [])
    # One script may start the leader or a headless worker, by the pod's rank.
    if launch is None or "--headless" in text or {"--uds", "--ssl-keyfile"} & launch.flags.keys():
        return None
    if launch.flags.get("--host", "0.0.0.0") not in ("0.0.0.0", "127.0.0.1", "localhost"):
        return None
    return parse_int(launch.flags.get("--port", str(DEFAULT_PORT) if launch.flags_complete else None))


def _image_name(image: str) -> str:
    return re.split("[:@]", image.rpartition("/")[2])[0].lower()


def _are_server_arguments(args: list[str]) -> bool:
    found = find_invocation(join_words(args)[:MAX_COMMAND_CHARACTERS])
    return found is not None and found.bare


def _takes_server_arguments(image: str, args: list[str], has_gpu: bool, has_vllm: bool) -> bool:
    if _SERVER_IMAGE.fullmatch(_image_name(image)):
        return not {"-h", "--help"} & set(args)
    if not _are_server_arguments(args):
        return has_gpu and has_vllm and "".join(args[:1]).startswith("--")
    # Other servers share a few of vLLM's flags, but each has its own as well.
    flags = {canonical(word.partition("=")[0]) for word in args if word.startswith("--")}
    are_vllms = flags <= LIFETIMES.keys() and not flags <= _GENERIC_FLAGS
    return has_vllm or (has_gpu and are_vllms and not re.search("sglang|sim", _image_name(image)))
