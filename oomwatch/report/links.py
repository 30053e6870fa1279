"""Where a daemon serves its reports."""

import re
from urllib.parse import quote

from oomwatch.records.origin import Origin

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
# The template where the user gives none.
POD_URL = "http://{address}:{port}"


def report_path(id: str, format: str = "html") -> str:
    """The path from the live page. It is relative, so it also works behind a path prefix."""
    return f"api/v1/incidents/{quote(id, safe='', errors='replace')}/report?format={format}"


def report_url(public_url: str, id: str) -> str:
    return f"{public_url.rstrip('/')}/{report_path(id)}"


def url_values(origin: Origin, address: str | None, port: int) -> dict[str, str | None]:
    """What each placeholder of a public URL stands for."""
    return {
        "host": origin.host,
        "namespace": origin.namespace,
        "pod": origin.pod,
        "node": origin.node,
        "workload": origin.workload,
        "address": f"[{address}]" if address and ":" in address else address,
        "port": str(port) if port else None,
    }


def filled_url(template: str, origin: Origin, address: str | None, port: int) -> str | None:
    """The template with its values, or None where one of them is unknown."""
    values = url_values(origin, address, port)
    if not all(map(values.get, PLACEHOLDER.findall(template))):
        return None
    return PLACEHOLDER.sub(lambda name: quote(values[name[1]] or "", safe="[]:", errors="replace"), template)
