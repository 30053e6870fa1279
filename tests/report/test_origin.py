import json

import pytest

from oomwatch.records.origin import Origin
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import report_from_json, report_to_json
from oomwatch.report.render import render_report
from oomwatch.report.slack import slack_message
from oomwatch.report.terminal import brief, listing_text
from tests.support import reports

POD = Origin("chat-0", "serving", "chat-0", "gpu-3", "chat")


def every_form(incident):
    message = slack_message(incident, None)
    documents = [render_report(PostMortem(incident), format) for format in ("text", "markdown", "html")]
    return [*documents, brief(incident), message["text"], json.dumps(message["blocks"])]


@pytest.mark.parametrize(
    ("origin", "words"),
    [(POD, "pod serving/chat-0, workload chat, node gpu-3"), (Origin("gpu-3"), "host gpu-3"), (Origin(pod="a"), "pod a")],
)  # fmt: skip
def test_every_form_says_where_it_happened(origin, words):
    assert all(words in text for text in every_form(reports.incident(origin=origin)))


def test_a_list_says_where_if_any_incident_does():
    header, known, unknown = listing_text([reports.incident(origin=POD), reports.incident()]).splitlines()
    column = header.index("WHERE")
    assert (known[column:].split()[0], unknown[column:].split()[0]) == ("serving/chat-0", "-")
    assert "WHERE" not in listing_text([reports.incident()])


def test_a_report_from_before_origins_opens_and_claims_no_place():
    saved = report_to_json(reports.report())
    del saved["origin"]
    assert every_form(report_from_json(saved).incident) == every_form(reports.incident())
