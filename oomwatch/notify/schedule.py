"""Which message is due when. Pure: the caller gives the time, in seconds on any steady clock."""

from dataclasses import dataclass, field

# After a message, repeats of its failure are gathered for this long and then sent as one.
QUIET_SECONDS = 900.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 300.0
MAX_RETRY_AFTER_SECONDS = 3600.0
# About a day at the longest back-off.
MAX_ATTEMPTS = 300
# A receiver that calls the message itself wrong won't change its mind, but a proxy may say so for a moment.
MAX_REFUSALS = 5
MAX_GROUPS = 100
MAX_KNOWN = 200


@dataclass(slots=True)
class Group:
    """The incidents of one fingerprint."""

    # The latest, which stands for all.
    id: str
    unsent: int = 0
    due: float = 0.0
    attempts: int = 0
    refusals: int = 0


@dataclass(slots=True)
class Schedule:
    groups: dict[str, Group] = field(default_factory=dict)
    # The ids that have been taken in, oldest first.
    known: list[str] = field(default_factory=list)
    # Set by Retry-After, which speaks for the receiver and so for every group.
    paused_until: float = 0.0

    def add(self, id_: str, fingerprint: str, now: float) -> None:
        if id_ in self.known:
            return
        self.known = [*self.known, id_][-MAX_KNOWN:]
        self.groups = {key: group for key, group in self.groups.items() if group.unsent or group.due > now}
        group = self.groups.setdefault(fingerprint or id_, Group(id_, due=now))
        group.id = id_
        group.unsent += 1
        if len(self.groups) > MAX_GROUPS:
            del self.groups[min(self.groups, key=lambda key: self.groups[key].unsent > 0)]

    def correct(self, id_: str, fingerprint: str, now: float) -> None:
        """Send an incident again because its verdict changed, unless its message is still waiting."""
        for group in self.groups.values():
            if group.id == id_ and group.unsent:
                return
        self.known = [known for known in self.known if known != id_]
        if (same := self.groups.get(fingerprint or id_)) and same.id == id_:
            same.due = now
        self.add(id_, fingerprint, now)

    def next_due(self) -> tuple[Group, float] | None:
        group = min((group for group in self.groups.values() if group.unsent), key=lambda g: g.due, default=None)
        return None if group is None else (group, max(group.due, self.paused_until))

    def delivered(self, group: Group, count: int, now: float) -> None:
        group.unsent -= count
        group.due, group.attempts, group.refusals = now + QUIET_SECONDS, 0, 0

    def failed(self, group: Group, now: float, refused: bool = False, retry_after: float | None = None) -> bool:
        """Plan the next attempt. False where there will be none."""
        group.due = now + min(FIRST_RETRY_SECONDS * 2 ** min(group.attempts, 30), LAST_RETRY_SECONDS)
        group.attempts += 1
        group.refusals += refused
        if retry_after is not None:
            self.paused_until = now + min(retry_after, MAX_RETRY_AFTER_SECONDS)
        if group.attempts < MAX_ATTEMPTS and group.refusals < MAX_REFUSALS:
            return True
        group.unsent = group.attempts = group.refusals = 0
        return False

    def resume(self, shift: float, now: float) -> None:
        """Move to a new daemon's clock. Failed messages are due at once, and a jump of the clock lengthens no wait."""
        self.paused_until = min(self.paused_until + shift, now + MAX_RETRY_AFTER_SECONDS) if self.paused_until else 0.0
        for group in self.groups.values():
            group.due = now if group.attempts else min(group.due + shift, now + QUIET_SECONDS)
