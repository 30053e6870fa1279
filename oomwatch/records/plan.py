"""What `plan` says of a command line."""

from dataclasses import dataclass, field

from oomwatch.records.incident import Avoid, Fix
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.vocabulary import Cause


@dataclass(frozen=True, slots=True)
class Goal:
    """So many requests of so many tokens at once."""

    context: int
    concurrency: int
    # By the command as it is.
    reached: bool | None
    kv_needed_bytes: int


@dataclass(frozen=True, slots=True)
class HostNeeds:
    """Of one node. It won't start with less than the least, and may need the second figure. RAM includes /dev/shm."""

    least_ram_bytes: int
    ram_bytes: int
    ram_limit_bytes: int | None
    least_shm_bytes: int
    shm_bytes: int
    shm_limit_bytes: int | None
    # What may be missing.
    ram_short_bytes: int
    shm_short_bytes: int


@dataclass(slots=True)
class Plan:
    # None where the margin is within the estimate's error, or the GPU's size is unknown.
    fits: bool | None
    # Room to spare in the step of start-up that decides; negative where it falls short.
    margin_bytes: int | None
    # How far off that margin may be.
    error_bytes: int | None
    # Why it won't start, or may not.
    cause: Cause | None
    summary: str
    ledger: Ledger
    # For one that starts: False where it is expected to run out of memory while serving.
    serves: bool | None = None
    # The least and the most that the pool may turn out to be.
    kv_pool_range_bytes: tuple[int, int] | None = None
    max_model_len: int | None = None
    # The greatest `--max-model-len` that vLLM would accept with this pool.
    longest_context: int | None = None
    # Requests of `max_model_len` tokens that the pool holds at once.
    concurrency: float | None = None
    goal: Goal | None = None
    # Best first.
    fixes: list[Fix] = field(default_factory=list)
    avoid: list[Avoid] = field(default_factory=list)
    # What was assumed, what isn't modelled, and flags that don't do what they seem to.
    notes: list[str] = field(default_factory=list)
    launch: Launch = field(default_factory=Launch)
    gpu_name: str | None = None
    # Where it is too close to call, the command that starts the server to find out.
    rehearse: str | None = None
    host: HostNeeds | None = None
