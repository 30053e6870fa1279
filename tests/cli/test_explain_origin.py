"""`explain` names only the place that its input shows."""

import json

import pytest

from oomwatch.records.codec import from_json
from oomwatch.records.origin import Origin
from oomwatch.report.event import event_message, event_reason
from tests.support import reports
from tests.support.command_line import runner
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING

LOG, POD = LOADING + SERVING + PROMPT_LOGPROBS_OOM, "chat-7d9f8b6c5d-x7k2p"
DESCRIPTION = f"""Name:             {POD}
Namespace:        serving
Node:             gpu-3/10.0.0.3
Labels:           app=chat
                  pod-template-hash=7d9f8b6c5d
Controlled By:    ReplicaSet/chat-7d9f8b6c5d
Containers:
  vllm:
    Image:        vllm/vllm-openai:v0.11.0
Volumes:
  config:
    Name:         settings
"""
DESCRIBED = Origin(None, "serving", POD, "gpu-3", "chat")


@pytest.fixture
def explain(monkeypatch, capsys, tmp_path):
    def explain(*texts):
        files = [tmp_path / f"{number}.log" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        return json.loads(runner(monkeypatch, capsys)("explain", "--format", "json", *files).out)["incidents"]

    monkeypatch.setenv("OOMWATCH_POD", "this-machine")
    return explain


def behind(prefix, log=LOG):
    return "".join(f"{prefix}{line}\n" for line in log.splitlines())


def collected(**labels):
    return "".join(json.dumps({"log": f"{line}\n", "kubernetes": labels}) + "\n" for line in LOG.splitlines())


@pytest.mark.parametrize(
    ("texts", "origins"),
    [
        ([LOG], [Origin()]),
        ([behind("[pod/chat-0/vllm] ")], [Origin(pod="chat-0")]),
        ([behind("Jan 15 08:00:00 gpu-3 vllm[41]: ")], [Origin("gpu-3")]),
        ([behind('2026-01-15T08:00:00Z {namespace="a", pod="chat-0"} ')], [Origin(None, "a", "chat-0")]),
        ([collected(pod_name="chat-0", namespace_name="a")], [Origin(None, "a", "chat-0")]),
        ([LOG, DESCRIPTION], [DESCRIBED]),
        ([DESCRIPTION + behind(f"[pod/{POD}/vllm] ")], [DESCRIBED]),
        ([behind("[pod/chat-0/vllm] "), DESCRIPTION], [Origin(pod="chat-0")]),
        ([LOG, DESCRIPTION + DESCRIPTION.replace("x7k2p", "q2w4z")], [Origin()]),
        ([LOG, "Name:  chat\nNamespace:  serving\nReplicas:  3 desired\n"], [Origin()]),
        ([LOG, LOG.replace("08:00", "09:00"), DESCRIPTION], [Origin()] * 2),
        ([behind("[pod/chat-0/vllm] ") + behind("[pod/chat-1/vllm] ")], [Origin(pod="chat-0"), Origin(pod="chat-1")]),
    ],
)
def test_the_origin_is_what_the_input_shows(explain, texts, origins):
    assert [from_json(Origin, incident["origin"]) for incident in explain(*texts)] == origins


def test_one_failure_has_one_fingerprint_on_other_pods_and_gpus(explain):
    other = LOG.replace("GPU 0", "GPU 3").replace("620.00 MiB", "410.00 MiB").replace("08:00:00", "11:22:33")
    [one], [two] = explain(behind("[pod/chat-0/vllm] ")), explain(behind("[pod/other-1/vllm] ", other))
    assert one["title"] != two["title"] and one["fingerprint"] == two["fingerprint"]


def test_oomwatchs_own_event_in_a_description_is_no_failure(explain):
    summary = "RuntimeError: Worker failed with error 'CUDA error: device-side assert triggered'"
    incident = reports.incident(cause="not_memory", summary=summary)
    event = f"Events:\n  Warning  {event_reason(incident)}  6s  oomwatch  {event_message(incident, None)}\n"
    assert explain(LOADING + SERVING, DESCRIPTION + event) == []
