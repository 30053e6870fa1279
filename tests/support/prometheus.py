"""A real Prometheus on loopback, and the dashboards' queries as Grafana would send them."""

import json
import re
import urllib.error
from urllib.parse import urlencode

import yaml

from tests.support.daemon import LOOPBACK, eventually
from tests.support.deploy_tools import ROOT, server

DASHBOARDS = {name: json.loads((ROOT / f"dashboards/{name}.json").read_text()) for name in ("server", "fleet")}
# A figure may have the title of another panel.
TARGETS = {
    f"{name}/{panel['title']}/{'figure' if panel['type'] == 'stat' else target['refId']}": target
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    for target in panel.get("targets", [])
} | {"server/annotation": DASHBOARDS["server"]["annotations"]["list"][0]}
VARIABLES = {
    f"{name}/{variable['name']}": variable
    for name, dashboard in DASHBOARDS.items()
    for variable in dashboard["templating"]["list"]
    if variable["type"] == "query"
}
ALL = {variable["name"]: variable["allValue"] for variable in VARIABLES.values() if variable.get("includeAll")}
TIMES = {"__range": "1h", "__range_s": "3600", "__rate_interval": "1m"}


def start(stack, folder, name, config, address, *flags):
    """Prometheus or Alertmanager, until the ExitStack `stack` closes."""
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    stack.enter_context(server(folder, name, f"--config.file={name}.yaml", f"--web.listen-address={address}", *flags))
    eventually(lambda: _is_ready(address), name)


def _is_ready(address):
    try:
        LOOPBACK.open(f"http://{address}/-/ready", timeout=30).close()
    except urllib.error.URLError:
        return False
    return True


def get(address, path, **query):
    try:
        with LOOPBACK.open(f"http://{address}{path}?{urlencode(query)}", timeout=30) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            raise AssertionError(error.read().decode()) from None


def interpolated(expr, **chosen):
    """A list stands for the chosen values of a variable that takes several. One that isn't given is "All"."""
    values = (
        ALL | TIMES | {name: _pattern(value) if isinstance(value, list) else value for name, value in chosen.items()}
    )
    return re.sub(r"\$([a-z_]+)", lambda variable: values[variable[1]], expr)


def _pattern(values):
    escaped = [re.sub(r"[$^*{}\[\]+?.()|]", r"\\\\\g<0>", value) for value in values]
    return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"


def query(address, expr, *, time=None, span=None, **chosen):
    """Its series now, at `time`, or in each second of `span`."""
    path = "/api/v1/query_range" if span else "/api/v1/query"
    when = {"start": span[0], "end": span[1], "step": 1} if span else {"time": time} if time else {}
    return get(address, path, query=interpolated(expr, **chosen), **when)["data"]["result"]


def options(address, variable, **chosen):
    """The values that a variable offers."""
    if found := re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]):
        return get(address, f"/api/v1/label/{found[2]}/values", **{"match[]": found[1]})["data"]
    series = query(address, re.fullmatch(r"query_result\((.*)\)", variable["query"])[1], **chosen)
    lines = ["{" + ",".join(f'{name}="{text}"' for name, text in one["metric"].items()) + "} 1 0" for one in series]
    return sorted(found[1] for line in lines if (found := re.search(variable["regex"].strip("/"), line)))


def legend_labels(target):
    texts = "".join(target.get(field, "") for field in ("legendFormat", "titleFormat", "textFormat"))
    # Only a MIG device has a uuid.
    return set(re.findall(r"{{(\w+)}}", texts)) - {"uuid"}
