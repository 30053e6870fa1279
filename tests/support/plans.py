"""Plans made in this process."""

import shlex
from dataclasses import replace

from oomwatch.engine.cards import gpu_from_text
from oomwatch.engine.command import parse_command
from oomwatch.engine.model_config import read_shape
from oomwatch.memory.model import estimate_model
from oomwatch.memory.setup import Setup
from oomwatch.plan.planner import make_plan


def setup_of(config, gpu, flags="", version="0.19.0", other_bytes=None, draft=None):
    launch = parse_command(["vllm", "serve", "MODEL", *shlex.split(flags)])
    card = gpu and replace(gpu_from_text(gpu), other_bytes=other_bytes)
    return Setup(replace(launch, version=version), read_shape(config), card, draft and read_shape(draft))


def plan_of(config, gpu, flags="", version="0.19.0", context=None, concurrency=None, **more):
    return make_plan(
        estimate_model(setup_of(config, gpu, flags, version, **more)), context=context, concurrency=concurrency
    )


def flags_of(fix):
    return fix.command.removeprefix("vllm serve MODEL")


def changes_of(fix):
    return {change.name: change.to for change in fix.changes}
