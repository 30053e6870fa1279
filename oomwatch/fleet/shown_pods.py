"""The pod that a saved log is of, where a collector's labels or a pasted `kubectl describe pod` show it."""

import re
from dataclasses import dataclass, field

from oomwatch.engine.logs.line import Line
from oomwatch.fleet.marks import origin_in_prefix, origin_in_record
from oomwatch.fleet.workload import workload_of
from oomwatch.records.origin import Origin

_FIELD = re.compile(r"(Name|Namespace|Node|Controlled By): +([\w.:/-]{1,600})\s*$")
_LABEL = re.compile(r"(?:Labels:)? +([\w./-]{1,320})=([\w.-]{0,63})\s*$")
_MAX_LABELS = 200


@dataclass(slots=True)
class _Description:
    fields: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)

    def origin(self) -> Origin:
        """Of the objects that kubectl describes, only a pod has a node."""
        if not {"Name", "Node"} <= self.fields.keys():
            return Origin()
        kind, _, owner = self.fields.get("Controlled By", "").partition("/")
        node, workload = self.fields["Node"].partition("/")[0], workload_of(self.labels, kind, owner)
        return Origin(None, self.fields.get("Namespace"), self.fields["Name"], node, workload)


class ShownPods:
    def __init__(self) -> None:
        self._origin, self._several = Origin(), False
        self._description = _Description()

    def read(self, line: Line) -> None:
        if envelope := line.envelope:
            self._note(origin_in_prefix(envelope) if isinstance(envelope, str) else origin_in_record(envelope))
        elif found := _FIELD.match(line.text):
            if found[1] == "Name":
                self._note(self._description.origin())
                self._description = _Description()
            self._description.fields[found[1]] = found[2]
        elif (found := _LABEL.match(line.text)) and len(self._description.labels) < _MAX_LABELS:
            self._description.labels[found[1]] = found[2]

    def origin(self) -> Origin:
        """Nothing is known where the input shows several places."""
        self._note(self._description.origin())
        return Origin() if self._several else self._origin

    def _note(self, origin: Origin) -> None:
        self._several |= self._origin.contradicts(origin)
        self._origin = self._origin.completed(origin)
