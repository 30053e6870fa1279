"""The options of `watch` and `run` that say where the server runs, and how others reach this daemon."""

import ipaddress
import os

import click

from oomwatch.cli.options import F, option
from oomwatch.daemon.settings import Settings
from oomwatch.records.errors import UserError
from oomwatch.records.origin import Origin
from oomwatch.report.links import PLACEHOLDER, filled_url, url_values

# Kubernetes' longest name.
_LONGEST_NAME = 253
_EXAMPLE = (Origin("host", "namespace", "pod", "node", "workload"), "192.0.2.1", 9877)


def example_url(template: str) -> str:
    """Return the template with made-up values, so that it can be checked as any URL."""
    url = filled_url(template, *_EXAMPLE)
    if url is None or "{" in url or "}" in url:
        known = url_values(*_EXAMPLE)
        wrong = next((name for name in PLACEHOLDER.findall(template) if name not in known), None)
        problem = "a brace has no partner" if wrong is None else f"{'{' + wrong[:40] + '}'!r} is no placeholder"
        raise click.BadParameter(f"{problem}; a template may hold {', '.join(f'{{{name}}}' for name in known)}")
    return url


def _name(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text and not (text.isprintable() and len(text) <= _LONGEST_NAME):
        raise click.BadParameter(f"expected a name of at most {_LONGEST_NAME} printable characters")
    return text or None


def _ip(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """The downward API's `status.podIPs` lists both of a pod's addresses, the main one first."""
    try:
        return str(ipaddress.ip_address(text.partition(",")[0].strip(" []"))) if text else None
    except ValueError:
        raise click.BadParameter(f"expected an IPv4 or IPv6 address, not {str(text)[:60]!r}") from None


def place_options(function: F) -> F:
    options = [
        option("--pod", metavar="NAME", callback=_name, help="vLLM's pod. Default: this one."),
        option("--namespace", metavar="NAME", callback=_name, help="Its namespace. Default: this pod's."),
        option("--node", metavar="NAME", callback=_name, help="Its node. Default: from the pod."),
        option("--workload", metavar="NAME", callback=_name, help="What it belongs to. Default: from the pod."),
        option("--pod-ip", metavar="ADDRESS", callback=_ip, help="Its address, for links. Default: from the pod."),
    ]
    for decorate in reversed(options):
        function = decorate(function)
    return function


def check_placeholders(settings: Settings) -> None:
    """Refuse a public URL that could never be filled."""
    in_pod = bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
    given = {
        "pod": ("--pod", settings.pod or in_pod),
        "namespace": ("--namespace", settings.namespace or in_pod),
        "node": ("--node", settings.node),
        "workload": ("--workload", settings.workload),
        "address": ("--pod-ip", settings.pod_ip),
    }
    for name in PLACEHOLDER.findall(settings.public_url or ""):
        if name in given and not (given[name][1] or settings.kubernetes_container):
            raise UserError(f"--public-url holds {{{name}}}, which is not known here; give {given[name][0]}")


def reachable_listen(listen: str, pod_ip: str | None) -> str:
    """Return the address to listen on. In a pod with an IPv6 address, "every address" must include that one."""
    host, _, port = listen.rpartition(":")
    return f"[::]:{port}" if host in ("", "0.0.0.0") and ":" in (pod_ip or "") else listen
