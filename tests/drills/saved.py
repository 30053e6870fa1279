"""Saved drills: where they are, and how a recorder's events become one."""

import json
import lzma
import re
from pathlib import Path

import oomwatch.demo
from oomwatch.demo.stories import STORIES
from tests.support.real_vllm import models_folder

FOLDER = Path(__file__).with_name("recordings")
_PUBLIC_PATHS = {
    r"/[\w./-]*/\.tools/vllm-[\w.]+": "/opt/venv",
    r"/[\w./-]*/oomwatch/gpusim/\w+": "/opt/gpusim",
    r"(?<![\w./-])(?!/opt/venv/)/[\w./-]*?/lib/python3": "/usr/lib/python3",
    r"/tmp/[\w./-]+": "/tmp/file",
    re.escape(f"{Path.home()}/"): "/home/user/",
}


def path_of(drill):
    """The demo's stories are in the package."""
    name = f"{drill.id}.jsonl.xz"
    in_demo = name in (story.file for story in STORIES.values())
    return (Path(oomwatch.demo.__file__).parent if in_demo else FOLDER) / name


def save(drill, events):
    path_of(drill).write_bytes(lzma.compress(as_text(drill.model, events).encode()))


def as_text(model, events):
    """The model's config comes first. vLLM's source lines and the machine's paths are left out."""
    config = json.loads((models_folder() / model / "config.json").read_text())
    kept = [event for event in events if not _is_source_line(event.get("log", ""))]
    lines = [{"t": 0, "config": config}, *({**event, "t": round(event["t"] - events[0]["t"], 3)} for event in kept)]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    for pattern, public in _PUBLIC_PATHS.items():
        text = re.sub(pattern, public, text)
    return text


def _is_source_line(line):
    text = re.sub(r"^(\S*\(.*? pid=\d+\)\S* )?([A-Z]+ [\d-]+ [\d:]+ \S+\] )?", "", line)
    return text.startswith("    ") and "█" not in text and "▀" not in text
