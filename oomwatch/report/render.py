"""One record, four formats. Each result ends in a newline."""

import json

from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report import facts, html, markdown, record, terminal

FORMATS = ("text", "markdown", "html", "json")


def render_report(report: PostMortem, format: str, color: bool = False) -> str:
    if format == "json":
        return json.dumps(record.report_to_json(report), indent=2) + "\n"
    # For people, one report reads like a log that held only this incident.
    return render_explanation(Explanation([report]), format, color)


def render_explanation(explanation: Explanation, format: str, color: bool = False) -> str:
    if format == "json":
        return json.dumps(record.explanation_to_json(explanation), indent=2) + "\n"
    shown = facts.for_reading(explanation)
    if format == "html":
        return html.render_document("report.html", explanation=shown) + "\n"
    if format == "markdown":
        return markdown.explanation_markdown(shown) + "\n"
    return terminal.explanation_text(shown, color) + "\n"
