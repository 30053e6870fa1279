"""The records that reports are rendered from."""

from dataclasses import dataclass, field

from oomwatch.records.incident import Forecast, Incident
from oomwatch.records.launch import Launch
from oomwatch.records.ledger import Ledger
from oomwatch.records.start import Start
from oomwatch.records.timeline import Timeline


@dataclass(slots=True)
class PostMortem:
    """In JSON, the incident's own fields with `timeline` beside them."""

    incident: Incident
    timeline: Timeline | None = None


@dataclass(slots=True)
class Explanation:
    """What `explain` found. The ledger and the launch are those of the log's last start."""

    # Oldest first.
    reports: list[PostMortem] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    launch: Launch = field(default_factory=Launch)
    # Whether the log shows the last start serving. Without it, no incident doesn't mean healthy.
    served: bool = False
    # How the last start was told to stop, where its log says so.
    stop_reason: str | None = None
    warnings: list[Forecast] = field(default_factory=list)
    # About the input: a line that was cut, a file that was reversed, a log that ends during load.
    notes: list[str] = field(default_factory=list)
    # Oldest first.
    starts: list[Start] = field(default_factory=list)
