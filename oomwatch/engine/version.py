"""vLLM's version numbers, and which engine a version runs."""

import re
from typing import Literal

from oomwatch.records.launch import Launch

Version = tuple[int, int, int]

NEWEST: Version = (0, 35, 0)

_NUMBER = re.compile(r"\s*[vV]?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?(?![0-9])")


def parse_version(text: str | None) -> Version | None:
    """'v0.6.3.post1' is (0, 6, 3). A build without tags calls itself '0.1.dev5+g..', which says nothing: None."""
    match = _NUMBER.match(text or "")
    if not match:
        return None
    version = (int(match[1]), int(match[2]), int(match[3] or 0))
    return None if version <= (0, 1, 0) else version


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def engine_of(launch: Launch) -> Literal["V0", "V1"] | None:
    """The engine that was seen, else the one that the version runs by default."""
    version = parse_version(launch.version)
    if launch.engine or version is None:
        return launch.engine
    if version >= (0, 11, 0):
        return "V1"
    chosen = launch.env.get("VLLM_USE_V1")
    if chosen in ("0", "1") and version >= (0, 6, 4):
        return "V1" if chosen == "1" else "V0"
    return "V1" if version >= (0, 8, 0) else "V0"
