"""`oomwatch report --from` on the logs of many pods."""

import csv
import io
import json
import shlex
from dataclasses import replace

import pytest

from oomwatch.cli.incident_input import read_incident
from oomwatch.records.incident import Change, Fix, Impact, Repeat
from oomwatch.records.origin import Elsewhere, Origin, Replica
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import incident_line
from oomwatch.report.wording import utc
from tests.support import reports
from tests.support.command_line import runner
from tests.support.reports import START

A, B = "chat-7d9f8b6c5d-x7k2p", "chat-5c6b7d8f9c-q2w4z"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return runner(monkeypatch, capsys)


def origin(pod, workload="chat", namespace="serving"):
    return Origin(pod, namespace, pod, f"node-of-{pod}", workload)


def line(id, at=0, **fields):
    fields = {"time": START + at, "end": START + at, "repeat": Repeat(), "impact": Impact(), "gpus": [], **fields}
    return incident_line(PostMortem(reports.incident(id=id, **fields)))


def released(text):
    """The line as the last release printed it."""
    report = json.loads(text)["oomwatch_incident"]
    return json.dumps({"oomwatch_incident": {key: report[key] for key in report.keys() - {"origin", "replica"}}})


def save(name, *lines):
    with open(name, "w") as file:
        file.write("".join(f"{each}\n" for each in lines))
    return name


def answer(run, *files):
    result = run("report", "--format", "json", "--from", *files)
    assert not result.err
    return json.loads(result.out)


def stamp(at):
    return utc(START + at, "%Y-%m-%dT%H:%M:%S.5Z")


def jsonl(records):
    return "\n".join(map(json.dumps, records))


def labels(pod):
    return {"container": "oomwatch", "namespace": "serving", "pod": pod}


def collected(pod, text):
    return json.dumps({"log": text, "stream": "stdout", "kubernetes": {"pod_name": pod}})


def grafana_csv(entries):
    text = io.StringIO()
    csv.writer(text).writerows(
        [("labels", "Time", "Line"), *(('{"app":"chat"}', stamp(at), each) for _, at, each in entries[::-1])]
    )
    return text.getvalue()


def loki_answer(entries, indent):
    streams = [
        {"stream": labels(pod), "values": [[f"{START + at}000000000", text] for own, at, text in entries[::-1] if own == pod]}
        for pod in (A, B)
    ]  # fmt: skip
    return json.dumps({"status": "success", "data": {"resultType": "streams", "result": streams}}, indent=indent)


# Each takes (pod, second, text), oldest first. Loki's tools give the newest first.
EXPORTS = {
    "kubectl": lambda entries: "\n".join(f"[pod/{pod}/oomwatch] {text}" for pod, _, text in entries),
    "kubectl with times": lambda entries: "\n".join(f"[pod/{pod}/oomwatch] {stamp(at)} {text}" for pod, at, text in entries),
    "stern": lambda entries: "\n".join(f"{pod} oomwatch {text}" for pod, _, text in entries),
    "stern in colour": lambda entries: "\n".join(f"\x1b[96mserving\x1b[0m \x1b[96m{pod}\x1b[0m \x1b[36mvllm\x1b[0m {stamp(at)} {text}" for pod, at, text in entries),
    "stern json": lambda entries: jsonl({"message": text, "nodeName": "n", "namespace": "serving", "podName": pod} for pod, _, text in entries),
    "stern extjson": lambda entries: "\n".join(f'{{"pod": "{pod}", "container": "oomwatch", "message": {text if text[0] == "{" else json.dumps(text)}}}' for pod, _, text in entries),
    "logcli": lambda entries: "Common labels: {}\n" + "\n".join(f'{stamp(at)} {{container="oomwatch", pod="{pod}"}}   {text}' for pod, at, text in entries[::-1]),
    "logcli jsonl": lambda entries: jsonl({"labels": labels(pod), "line": text, "timestamp": stamp(at)} for pod, at, text in entries[::-1]),
    "loki": lambda entries: loki_answer(entries, None),
    "loki through jq": lambda entries: loki_answer(entries, 2),
    "grafana json": lambda entries: json.dumps([{"line": text, "timestamp": f"{START + at}000000000", "fields": labels(pod)} for pod, at, text in entries[::-1]], indent=1),
    "fluent bit": lambda entries: "\n".join(collected(pod, text) for pod, _, text in entries),
    "aws logs tail": lambda entries: "\n".join(f"{stamp(at)} stream {collected(pod, text)}" for pod, at, text in entries),
    "a collector that parses": lambda entries: "\n".join(f"{stamp(at)} {json.dumps({'kubernetes': labels(pod), **(json.loads(text) if text[0] == '{' else {})})}" for pod, at, text in entries),
    "cloudwatch csv": lambda entries: grafana_csv([(pod, at, collected(pod, text)) for pod, at, text in entries]),
    "google cloud": lambda entries: json.dumps([{"jsonPayload": json.loads(text) if text[0] == "{" else {}, "resource": {"labels": {"pod_name": pod}}, "timestamp": stamp(at)} for pod, at, text in entries[::-1]], indent=2),
}  # fmt: skip
WITHOUT_PODS = {
    "logcli raw": lambda entries: "\n".join(text for *_, text in entries[::-1]),
    "grafana text": lambda entries: "\n".join(f"{START + at}000\t{stamp(at)}\t{text}" for _, at, text in entries[::-1]),
    "grafana csv": grafana_csv,
}


def fleet(old):
    """Two pods fail with one id. The first is back later, and fails again."""
    entries = [
        (A, 0, "oomwatch: the live page is at http://0.0.0.0:9877/"),
        (A, 1, line("aa", 1, origin=origin(A))),
        (B, 2, line("aa", 2, origin=origin(B))),
        (A, 60, line("aa", 1, origin=origin(A), impact=Impact(down_seconds=59))),
        (A, 90, line("bb", 90, origin=origin(A), repeat=Repeat(2, START + 1))),
    ]
    return [(pod, at, released(text) if old and text[0] == "{" else text) for pod, at, text in entries]


@pytest.mark.parametrize(
    ("export", "old"), [(name, old) for name in EXPORTS for old in (False, True)] + [(name, False) for name in WITHOUT_PODS]
)  # fmt: skip
def test_each_incident_counts_once_in_its_latest_revision(run, export, old):
    found = answer(run, save("log", (EXPORTS | WITHOUT_PODS)[export](fleet(old))))
    listed = [(each["id"], each["origin"]["pod"], each["impact"]["down_seconds"]) for each in found["incidents"]]
    assert listed == [("bb", A, None), ("aa", B, None), ("aa", A, 59)]
    [group] = found["groups"]
    assert (group["count"], group["first_time"], group["last_time"]) == (3, START + 1, START + 90)
    assert group["incidents"] == ["bb", f"aa@{B}", f"aa@{A}"]
    assert [(each["name"], len(each["origins"])) for each in group["workloads"]] == [("chat", 2)]


def test_a_verdict_that_was_corrected_stays_so_in_an_export_with_the_newest_first(run):
    entries = [(A, 1, line("aa", cause="killed")), (A, 15, line("aa", cause="host_memory"))]
    for export in ("logcli", "loki", "grafana json"):
        assert [each["cause"] for each in answer(run, save("log", EXPORTS[export](entries)))["incidents"]] == [
            "host_memory"
        ]


def test_files_may_overlap_come_in_any_order_and_hold_nothing(run):
    first, last = (text for pod, _, text in fleet(old=False)[1:4] if pod == A)
    files = [save("new.log", last), save("healthy.log", "oomwatch: started"), save("old.log", first, line("bb", 5))]
    for arguments in (files, files[::-1], [files[0], "--from", files[2], "--from", files[0]]):
        found = answer(run, *arguments)["incidents"]
        assert [(each["id"], each["impact"]["down_seconds"]) for each in found] == [("bb", None), ("aa", 59)]
    assert run("report", "--from", *files, "bb").out.startswith("Out of GPU memory")
    assert "neither 'bb' nor 'absent.log' is a file" in run("report", "bb", "--from", *files, "absent.log").refusal()


def test_the_variable_names_one_file_whatever_its_name(run, monkeypatch):
    monkeypatch.setenv("OOMWATCH_FROM", save("my logs", line("aa")))
    assert run("report").out.startswith("Out of GPU memory")


def test_reports_without_an_origin_are_told_apart_by_their_gpus(run):
    lines = [released(line("aa", gpus=[reports.gpu_state(gpu)])) for gpu in (0, 1, 0)]
    assert answer(run, save("log", *lines))["groups"][0]["incidents"] == ["aa@GPU-1", "aa@GPU-0"]


def test_an_id_that_pods_share_is_chosen_and_replayed_by_its_pod(run, tmp_path):
    places = [origin("vllm-0"), origin("vllm-0", namespace="test"), origin("vllm-1")]
    save("log", *(line("aa11", at, origin=place, summary=f"number {at}") for at, place in enumerate(places)))
    names = [row.split()[0] for row in run("report", "--from", "log").out.splitlines()[1:4]]
    assert names == ["aa11@vllm-1", "aa11@test/vllm-0", "aa11@serving/vllm-0"]
    for name, number in [*zip(names, (2, 1, 0), strict=True), ("aa11", 2), ("aa@serving/vllm-0", 0)]:
        report = json.loads(run("report", name, "--from", "log", "--format", "json").out)
        assert (
            report["summary"] == read_incident(shlex.split(report["replay"])[3], tmp_path).summary == f"number {number}"
        )
    assert "no incident 'aa11@other'" in run("report", "aa11@other", "--from", "log").refusal()


def test_two_pods_lines_in_pieces_are_each_joined(run):
    pieces = [
        [f"[pod/{pod}/oomwatch] {text[at : at + 16384]}" for at in range(0, len(text), 16384)]
        for pod, text in ((pod, line("aa", origin=origin(pod), summary=f"{pod} " * 2000)) for pod in (A, B))
    ]
    found = answer(run, save("log", *(piece for pair in zip(*pieces, strict=True) for piece in pair)))["incidents"]
    assert {each["summary"] for each in found} == {f"{pod} " * 2000 for pod in (A, B)}


@pytest.mark.parametrize("export", ["kubectl", "logcli jsonl"])
def test_lines_that_a_log_store_cut_short_are_counted(run, export):
    cut, whole = (A, 1, line("aa")[:900]), (B, 2, line("bb"))
    assert "skipped 2 damaged reports" in run("report", "--from", save("log", EXPORTS[export]([cut, whole, cut]))).err
    assert "only 1 damaged report" in run("report", "--from", save("log", EXPORTS[export]([cut]))).refusal()


def test_a_group_says_what_how_often_where_since_when_and_each_workloads_fix(run):
    other_fix = [Fix([Change("--max-num-seqs", 256, 64, "down")], "", "")]
    save(
        "log",
        line("a1", 0, origin=origin(A), repeat=Repeat(5, START - 86400)),
        line("a2", 60, origin=origin(A), repeat=Repeat(6, START - 86400)),
        line("b1", 120, origin=origin(B)),
        line("c1", 30, origin=Origin("gpu-3"), fixes=other_fix),
        *(line(f"d{at}", at, origin=origin(A), fingerprint="f2", fatal=False, title="Pool full") for at in range(9)),
    )
    text = " ".join(run("report", "--from", "log").out.partition("2 kinds of failure")[2].split())
    assert text.startswith(
        "4 times: Out of GPU memory during prefill, GPU 0 What prefill_activations, fatal, acme/chat-7b, fingerprint f1 "
        "When 2026-05-28 20:26:40 UTC to 2026-05-28 20:28:40 UTC "
        "Before 4 more that the input lacks, since 2026-05-27 20:26:40 UTC "
        f"Where serving/chat, 3 times; 2 pods: {B} and {A}; 2 nodes: node-of-{B} and node-of-{A} "
        "Fix --gpu-memory-utilization 0.95 -> 0.9 Latest b1 "
        "Where gpu-3, once Fix --max-num-seqs 256 -> 64 Latest c1 9 times: Pool full"
    )
    for format in ("markdown", "html"):
        document = run("report", "--from", "log", "--format", format).out
        assert "prefill_activations b1" in document.replace("`", "") and "9 times: Pool full" in document


def test_a_replicas_reports_are_one_failure_told_by_the_node_that_failed_first(run):
    leader = {
        "cause": "killed",
        "fingerprint": "f2",
        "elsewhere": Elsewhere((1,)),
        "replica": Replica("chat-0:29501", 0, 2),
    }
    worker = {"replica": replace(leader["replica"], node_rank=1)}
    rounds = [
        (line(f"a{at}", at + 3, origin=origin("chat-0"), **leader), line(f"b{at}", at, origin=origin("chat-0-1"), **worker))
        for at in (0, 900)
    ]  # fmt: skip
    files = [
        save(name, *lines) for name, lines in zip(("leader.log", "worker.log"), zip(*rounds, strict=True), strict=True)
    ]
    found = answer(run, *files)
    [group] = found["groups"]
    assert (len(found["incidents"]), group["cause"], group["count"]) == (4, "prefill_activations", 2)
    assert (group["incidents"], group["follower_incidents"]) == (["b900", "b0"], ["a900", "a0"])
    assert "chat-0 went down with it; see a900" in run("report", "--from", *files).out


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_names_from_a_log_stay_text(run, format):
    place = reports.poisoned(origin(A))
    text = run(
        "report", "--format", format, "--from", save("log", line("aa", origin=place), line("bb", origin=place))
    ).out
    assert "evil.example" in text and "\x1b" not in text and "\u202e" not in text
    assert format != "html" or "<img src=x" not in text


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_count_that_goes_on_in_a_new_pod_adds_no_earlier_failures(run, lacking):
    """The data folder is on a volume."""
    lines = [
        line(f"a{number}", number, origin=origin(pod), repeat=Repeat(lacking + number + 1, START - lacking))
        for number, pod in enumerate([A, A, B])
    ]
    (group,) = answer(run, save("log", *lines))["groups"]
    assert (group["count"], group["earlier_count"]) == (3, lacking)
