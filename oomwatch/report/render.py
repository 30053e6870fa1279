"""One record, four formats. Each result ends in a newline."""

import json

from oomwatch.records.postmortem import Explanation, PostMortem
from oomwatch.report import html, markdown, record, terminal

FORMATS = ("text", "markdown", "html", "json")


def render_report(report: PostMortem, format: str, color: bool = False) -> str:
    match format:
        case "text":
            return terminal.report_text(report, color) + "\n"
        case "markdown":
            return markdown.report_markdown(report) + "\n"
        case "html":
            return html.report_html(report) + "\n"
        case "json":
            return json.dumps(record.report_to_json(report), indent=2) + "\n"
    raise ValueError(f"no such format: {format}")


def render_explanation(explanation: Explanation, format: str, color: bool = False) -> str:
    match format:
        case "text":
            return terminal.explanation_text(explanation, color) + "\n"
        case "markdown":
            return markdown.explanation_markdown(explanation) + "\n"
        case "html":
            return html.explanation_html(explanation) + "\n"
        case "json":
            return json.dumps(record.explanation_to_json(explanation), indent=2) + "\n"
    raise ValueError(f"no such format: {format}")
