"""The commands that start a rehearsal: to reproduce a failure while serving, or to settle a plan."""

import shlex
from collections.abc import Sequence

from oomwatch.engine.cards import CARDS
from oomwatch.engine.corrected_command import serve_command
from oomwatch.records.incident import UNSEEN_FLAGS, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.vocabulary import Cause

# Requests of the right shape bring these about again.
REPLAYABLE_CAUSES: tuple[Cause, ...] = (
    "prefill_activations",
    "decode_batch",
    "logprobs",
    "multimodal_encoder",
    "kv_exhaustion",
    "fragmentation",
    "other_process",
    "undetermined",
)


def can_replay(incident: Incident) -> bool:
    """Whether requests to a server can reproduce it. A program that embeds vLLM has no server."""
    is_one_server = not incident.launch.embedded and incident.replica is None
    return incident.phase != "load" and incident.cause in REPLAYABLE_CAUSES and is_one_server


def replay_command(incident: Incident, origin: str, data_dir: str | None = None) -> str | None:
    """Return the command for a POSIX shell, or None where there is nothing to replay. `origin` is an id or a file."""
    if not can_replay(incident):
        return None
    options = ["--replay", origin, *(["--data-dir", data_dir] if data_dir else [])]
    if incident.provenance != "real":
        products = {gpu.name for gpu in incident.gpus}
        options += next((["--gpu-memory", name] for name, card in CARDS.items() if card.product in products), [])
    return rehearse_command(incident.launch, options)


def rehearse_command(launch: Launch, options: list[str]) -> str:
    """Return `oomwatch rehearse` with these options, for the launch's server."""
    unseen = f"vllm serve {shlex.quote(launch.model or 'MODEL')} {UNSEEN_FLAGS}"
    variables, server = serve_command(launch) or ("", unseen)
    return f"{variables} {shlex.join(['oomwatch', 'rehearse', *options])} -- {server}".lstrip()


def add_replays(incidents: Sequence[Incident], file: str) -> None:
    """Give each incident of a file its command. The file's name alone stands for the last that can be replayed."""
    replayable = list(filter(can_replay, incidents))
    for incident in replayable:
        incident.replay = replay_command(incident, file if incident is replayable[-1] else f"{file}#{incident.id}")
