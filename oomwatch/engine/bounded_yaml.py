"""YAML within limits. PyYAML takes minutes over deep nesting, and a few dozen nested aliases expand to gigabytes."""

from typing import Any

import yaml

from oomwatch.records.errors import UserError

MAX_DEPTH, MAX_ALIASES, MAX_VALUES = 32, 8, 10_000


def load_yaml(name: str, data: str | bytes, loader: type[yaml.SafeLoader | yaml.BaseLoader]) -> Any:
    """Raises UserError. The parser stops at the first limit that is passed."""
    depth = aliases = 0
    try:
        for count, event in enumerate(yaml.parse(data, loader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{name} is nested more than {MAX_DEPTH} levels deep")
            if aliases > MAX_ALIASES or count > MAX_VALUES:
                raise UserError(f"{name} has more than {MAX_ALIASES} aliases or {MAX_VALUES:,} values")
        return yaml.load(data, loader)
    # A value that doesn't fit its tag, such as `!!bool maybe`, raises the built-in errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        raise UserError(f"{name}{f', line {mark.line + 1},' if mark else ''} is not YAML: {problem[:120]}") from None
