"""A size, and how far off it may be."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Figure:
    size: int
    error: int = 0
    measured: bool = False
    # How much better it may turn out beyond the error: a part smaller, the pool larger.
    slack: int = 0


def estimate(size: float, error: float, slack: float = 0) -> Figure:
    return Figure(int(size), int(error), slack=int(slack))


def joint_error(*figures: Figure) -> int:
    """The errors have unrelated causes, so they seldom all point one way."""
    return int(math.hypot(*(figure.error for figure in figures)))
