import pytest

from oomwatch.report import wording
from oomwatch.report.event import MESSAGE_BYTES, event_message
from tests.support import reports

LINK = "http://[fd00::7]:9877/api/v1/incidents/a/report?format=html"


def test_the_message_has_the_verdict_the_fix_and_the_link():
    incident = reports.incident(provenance="simulated")
    message = event_message(incident, LINK)
    assert message.startswith(f"[Simulated] {incident.title} ({incident.cause}, ")
    assert incident.summary in message
    assert message.endswith(f" Fix: {wording.fix_text(incident.fixes[0])}. Report: {LINK}")


@pytest.mark.parametrize("word", ["1234 ", "模型", "\x1b[2J\n", "\udc80"])
@pytest.mark.parametrize("link", [LINK, LINK * 9, None])
def test_long_texts_are_cut_to_the_apis_limit_but_the_way_to_the_report_is_whole(word, link):
    message = event_message(reports.incident(id="a", title="T " + word * 900, summary="S " + word * 900), link)
    assert len(message.encode()) <= MESSAGE_BYTES and message.isprintable()
    assert " Fix: " in message and message.endswith(LINK if link == LINK else "oomwatch report a")
