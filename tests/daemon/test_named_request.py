"""A request's id on its way from a worker's probe to every place that a person reads."""

import json
import shlex
import time
from contextlib import closing
from dataclasses import replace

from oomwatch.probe.oomwatch_probe.link import Link
from oomwatch.records.codec import to_json
from oomwatch.records.probe import ProbeStart, Worker
from oomwatch.records.step import AllocatorState, Request
from oomwatch.records.units import GIB
from tests.support import probed
from tests.support.daemon import eventually
from tests.support.deployed_log import LOADING, PROMPT_LOGPROBS_OOM, SERVING
from tests.support.webhook import WebhookReceiver

ID = "cmpl-order-17\x1b[2J<img src=x>\u202e"


def test_the_fatal_request_is_named_everywhere_but_in_the_metrics(rig):
    receiver, socket = rig.enter_context(WebhookReceiver()), str(rig.folder / "probe.sock")
    daemon = rig.watch("--probe-socket", socket, "--webhook-url", receiver.url)
    rig.write_log(LOADING + SERVING)
    rig.gpus.use(22 * GIB)
    rig.endpoint.start()
    daemon.wait_phase("idle")
    worker, probe = Worker(11, rank=1, uuid=rig.gpus.uuid(0)), rig.enter_context(closing(Link(socket)))
    eventually(lambda: probe.send("start", to_json(ProbeStart(time.monotonic(), worker, probed.MEMORY))))
    daemon.wait_source("probe", "up")
    oom = probed.oom(time.monotonic(), worker)
    step = replace(oom.step, prefill_requests=1, requests=[Request(ID, 500, 500, True, prompt_logprobs=1)])
    assert probe.send("oom", to_json(replace(oom, step=step, allocator=AllocatorState(20 * GIB, GIB, GIB, 0))))
    probe.close()
    daemon.wait_source("probe", "waiting")
    rig.write_log(PROMPT_LOGPROBS_OOM)
    rig.end_server(1)

    [incident] = daemon.wait_incidents()
    for record in (incident, eventually(lambda: receiver.delivered)[0], eventually(daemon.printed_incidents)[0]):
        assert (record["requests"][0]["id"], record["rank"], record["allocator"]["live_bytes"]) == (ID, 1, 20 * GIB)
        options = ["--replay", incident["id"], "--data-dir", str(rig.data_dir)]
        assert shlex.split(record["replay"])[2:6] == options
    eventually(lambda: "Report:" in daemon.err)
    report = f"/api/v1/incidents/{incident['id']}/report?format="
    texts = [daemon.err, *(daemon.text(report + format) for format in ("text", "markdown", "html"))]
    assert all(
        f"rehearse--replay{incident['id']}" in text.replace("</span> <span>", "").replace(" ", "") for text in texts
    )
    for text in (*texts, daemon.text("/")):
        assert r"cmpl-order-17\x1b[2J" in text and "rank 1" in text
        assert "\x1b" not in text and "\u202e" not in text
    assert "order-17" not in daemon.text("/metrics")
    fields = json.loads(daemon.text("/openapi.json"))["components"]["schemas"]["Incident"]["properties"]
    assert fields.keys() == incident.keys()
