"""The demo's stories. Each is a recorded drill: a real vLLM on a simulated 24 GiB GPU."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path

from oomwatch.engine.model_config import read_shape
from oomwatch.records.observation import Observation
from oomwatch.records.shape import ModelShape
from oomwatch.records.vocabulary import Provenance
from oomwatch.sources.recording import read_recording


@dataclass(frozen=True, slots=True)
class Story:
    file: str
    plot: str
    provenance: Provenance = "simulated"

    @property
    def notice(self) -> str:
        return f"{self.provenance.capitalize()}: real vLLM, simulated GPU. {self.plot}"

    def read(self) -> tuple[ModelShape, list[Observation]]:
        """Return the model's shape, from the first line, and the observations."""
        with lzma.open(Path(__file__).with_name(self.file), "rt", encoding="utf-8") as lines:
            return read_shape(json.loads(next(lines))["config"]), read_recording(lines, first_poll=0.5)


STORIES = {
    "recording": Story(
        "every-phase-0.35.0.jsonl.xz",
        "A 7B model on 24 GiB fills its KV pool, then runs out of GPU memory on a prompt that asks for logprobs.",
        "replay",
    ),
    "prefill": Story("long-prompts-0.19.0.jsonl.xz", "A 7B model on 24 GiB dies in prefill under four long prompts."),
    "leftover": Story("leftover-0.19.0.jsonl.xz", "A leftover worker holds one of two 24 GiB GPUs at start-up."),
    "context": Story("context-0.19.0.jsonl.xz", "A 4-bit 32B model fits 24 GiB, and its context doesn't."),
}
