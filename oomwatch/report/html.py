"""HTML from the templates: self-contained, auto-escaped, and allowed no style or script but its own."""

import base64
import functools
import hashlib
from importlib import resources
from typing import TYPE_CHECKING

from oomwatch import __version__
from oomwatch.report import facts, host_view, ledger_view, links, live_view, start_view, steps, wording
from oomwatch.report.chart.build import build_chart
from oomwatch.report.container import container_yaml
from oomwatch.report.safe import printable, printable_command

if TYPE_CHECKING:
    from jinja2 import Environment


def render_document(template: str, live: bool = False, **context: object) -> str:
    """A whole page. Only a `live` one may make requests, and only to where it came from."""
    style = _assets("page.css", "chart.css", *(["live.css"] if live else []))
    script = _assets("chart.js", "live.js" if live else "report.js")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        f"base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if live else "")
    )
    page = render_fragment(template, style=style, script=script, policy=policy, **context)
    # ASCII survives any locale and any ticket system.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def render_fragment(template: str, **context: object) -> str:
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> "Environment":
    # Imported late: a daemon that renders nothing shouldn't carry it.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("oomwatch.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        # Markup, which macros return, is a subclass of str and passes unchanged.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        version=__version__,
        build_chart=build_chart,
        facts=facts,
        host_view=host_view,
        ledger_view=ledger_view,
        container_yaml=container_yaml,
        links=links,
        live_view=live_view,
        printable_command=printable_command,
        start_view=start_view,
        steps=steps,
        wording=wording,
    )
    return environment


@functools.cache
def _assets(*names: str) -> str:
    folder = resources.files("oomwatch.report") / "assets"
    return "".join((folder / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
