"""The origin that a tool wrote beside a log's line: in a prefix, or in a JSON record's labels."""

import re
from typing import Any

from oomwatch.fleet.workload import RANDOM_CHARACTER
from oomwatch.records.origin import Origin

_NAME = r"[a-z0-9](?:[-.a-z0-9]{0,251}[a-z0-9])?"
_ISO_TIME = r"\d{4}-\d\d-\d\dT\S{8,30}"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_KUBECTL = re.compile(rf"\[pod/(?P<pod>{_NAME})/{_NAME}\]")
# [NAMESPACE] POD CONTAINER. Any words may look so, so the pod's name must end as a controller ends it, or the
# container be ours.
_STERN = re.compile(
    rf"(?:(?P<namespace>{_NAME}) )?(?P<pod>{_NAME}(?:-\d{{1,4}}|-{RANDOM_CHARACTER}{{5}})|{_NAME}(?= oomwatch )) "
    rf"{_NAME} (?=$|[\d(\[{{A-Z])"
)
_JOURNAL = re.compile(
    rf"(?:[A-Z][a-z]{{2}} [ \d]\d [\d:.]{{8,15}}|{_ISO_TIME}) (?P<host>[\w.-]{{1,253}}) [^\s:]{{1,80}}\[\d+\]: "
)
_LOGCLI = re.compile(rf'{_ISO_TIME} +\{{((?:\w+="(?:[^"\\]|\\.)*"(?:, )?)+)\}}')
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
# As Loki, stern, Fluent Bit, Vector, OpenTelemetry and Google Cloud name them.
_HOLDERS = ("kubernetes", "labels", "fields", "stream", "resource")
_POD_KEYS = ("pod", "pod_name", "podName", "k8s_pod_name", "k8s.pod.name")
_NAMESPACE_KEYS = ("namespace", "namespace_name", "pod_namespace", "k8s_namespace_name", "k8s.namespace.name")
_NODE_KEYS = ("node", "node_name", "nodeName", "pod_node_name", "k8s_node_name", "k8s.node.name")


def origin_in_prefix(text: str) -> Origin:
    """Return what `kubectl logs --prefix`, stern, journalctl or logcli put at the start of the text."""
    text = _COLOUR.sub("", text[:4000])
    if labels := _LOGCLI.match(text):
        return origin_in_record(dict(_LABEL.findall(labels[1])))
    match = _KUBECTL.match(text) or _JOURNAL.match(text) or _STERN.match(text)
    return Origin(**match.groupdict()) if match else Origin()


def origin_in_record(record: dict[str, Any]) -> Origin:
    labels = _labels(record, depth=2)

    def named(keys: tuple[str, ...]) -> str | None:
        return next((labels[key] for key in keys if re.fullmatch(_NAME, labels.get(key, ""))), None)

    if pod := named(_POD_KEYS):
        return Origin(namespace=named(_NAMESPACE_KEYS), pod=pod, node=named(_NODE_KEYS))
    return Origin(host=named(("_HOSTNAME",)))


def _labels(record: dict[str, Any], depth: int) -> dict[str, str]:
    labels = {key: value for key, value in record.items() if isinstance(value, str)}
    for holder in _HOLDERS if depth else ():
        if isinstance(record.get(holder), dict):
            labels |= _labels(record[holder], depth - 1)
    return labels
