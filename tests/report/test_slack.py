import html
import json
import shlex
import subprocess

import pytest

from oomwatch.records.incident import Fix, Incident
from oomwatch.report.slack import slack_message
from tests.support import reports

LINK = "https://ops.test/api/v1/incidents/a/report?format=html"


def texts(message):
    return [text for block in message["blocks"] for text in block.get("elements") or [block["text"]]]


def test_the_message_has_verdict_fix_command_and_link():
    incident = reports.incident()
    message = slack_message(incident, LINK, grouped=12)
    shown = "\n".join(text["text"] for text in texts(message))
    for expected in (incident.title, incident.summary, reports.COMMAND, "Avoid --kv-cache-dtype fp8", "acme/chat-7b"):
        assert expected in shown
    for expected in ("Fix: --gpu-memory-utilization 0.95 → 0.9", "12 incidents like this", f"<{LINK}|Open the report>"):
        assert expected in shown and expected in message["text"]
    assert "Cost: The pool keeps" in shown and "Simulated" not in shown


@pytest.mark.parametrize("provenance, mark", [("simulated", "[Simulated] "), ("replay", "[Replay] ")])
def test_what_is_not_real_says_so_first(provenance, mark):
    message = slack_message(reports.incident(provenance=provenance), None)
    assert message["text"].startswith(mark) and texts(message)[0]["text"].startswith(mark)


def test_text_stays_text():
    attack = "<!channel> <https://evil.example|click> *bold* & " + reports.HOSTILE
    message = slack_message(reports.poisoned(reports.incident(), attack), None)
    assert {text["type"] for text in texts(message)} == {"plain_text"} and message["mrkdwn"] is False
    everything = json.dumps(message, ensure_ascii=False)
    assert "&lt;!channel&gt;" in everything
    assert "<" not in everything and everything.isprintable()


def test_a_link_cannot_leave_its_brackets():
    anchor = texts(slack_message(reports.incident(), "https://ops.test/a|b><!here>?x=1&y=2"))[-1]["text"]
    assert anchor == "<https://ops.test/a%7Cb%3E%3C%21here%3E?x=1&amp;y=2|Open the report>"


def test_long_text_is_cut_between_escapes_and_a_command_never():
    incident = reports.incident(title="<" * 200, summary="&" * 4000, fixes=[Fix([], "", "", "vllm " + "x" * 4000)])
    header, *others = (text["text"] for text in texts(slack_message(incident, None)))
    assert len(header) <= 150 and set(html.unescape(header)) == {"<", "…"}
    assert max(map(len, others)) in range(2990, 3001)
    assert not any("vllm x" in text for text in others)


def test_no_block_is_empty():
    assert all(text["text"] for text in texts(slack_message(Incident("a", "killed", "idle", "low", "", ""), None)))


def test_the_command_runs_as_it_was():
    argument = "{% if a < b %}\n\t&"
    fix = Fix([], "", "", shlex.join(["printf", "%s", argument]))
    [command] = [
        text["text"] for text in texts(slack_message(reports.incident(fixes=[fix]), None)) if "printf" in text["text"]
    ]
    assert subprocess.check_output(["bash", "-c", html.unescape(command)], text=True) == argument
