"""One object of a config.json, read with checks."""

from dataclasses import dataclass
from typing import Any

from oomwatch.records.errors import UserError

_LARGEST = 2**40


@dataclass(frozen=True, slots=True)
class Section:
    """Each reader takes the names that a figure goes by, and uses the first that is there."""

    values: dict[str, Any]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def number(self, *names: str) -> float | None:
        for name in filter(self.has, names):
            value = self.values[name]
            # Some families give a figure for each layer.
            if isinstance(value, list) and all(type(item) is int or item is None for item in value):
                value = max(filter(None, value), default=0)
            if type(value) not in (int, float) or not -1 <= value <= _LARGEST:
                raise UserError(f"{name} can't be {str(value)[:40]!r}")
            if value > 0:
                return float(value)
        return None

    def count(self, *names: str, default: int = 0) -> int:
        return int(self.number(*names) or 0) or default

    def required(self, *names: str) -> int:
        count = self.count(*names)
        if not count:
            raise UserError(f"{names[0]} is missing or zero")
        return count

    def text(self, *names: str) -> str:
        return next((value.lower() for name in names if isinstance(value := self.values.get(name), str)), "")

    def switch(self, name: str) -> bool | None:
        value = self.values.get(name)
        if value is not None and value not in (True, False):
            raise UserError(f"{name} must be true or false, not {str(value)[:40]!r}")
        return None if value is None else bool(value)

    def items(self, *names: str) -> list[Any]:
        return next((value for name in names if isinstance(value := self.values.get(name), list)), [])

    def section(self, *names: str) -> "Section":
        return Section(next((value for name in names if isinstance(value := self.values.get(name), dict)), {}))

    @property
    def family(self) -> str:
        return self.text("model_type")
