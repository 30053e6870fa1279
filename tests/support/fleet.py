"""A real Prometheus that scrapes real exporters through a rollout. Their snapshots are simulated."""

import time
from dataclasses import dataclass, replace

import yaml
from fastapi import HTTPException

from oomwatch.records.incident import Forecast
from oomwatch.records.launch import Launch
from oomwatch.records.machine import GpuProcess
from oomwatch.records.origin import Origin, Replica
from oomwatch.records.snapshot import IncidentCount, Snapshot
from oomwatch.records.timeline import IncidentMark
from oomwatch.records.units import GIB
from tests.support import prometheus
from tests.support.daemon import eventually
from tests.support.deploy_tools import ROOT, free_ports
from tests.support.saved_metrics import full_snapshot
from tests.support.server import serving

CHAT, SMALL, BIG = "acme/chat+v1.5", "acme/small", "acme/big"
OLD, NEW = "0.19.0", "0.35.0"
ADDRESS = "10.0.0.7:9877"
# What release 935380e doesn't export.
NEWER_SERIES = (
    "oomwatch_(server_info|should_serve|last_incident_info|gpu_memory_(leftover|budget)_bytes"
    "|host_memory_process_bytes|shm_stale_.*)"
)


def pod(namespace, name, **labels):
    """The labels that the PodMonitor gives."""
    return {"job": "pods", "namespace": namespace, "pod": name, "instance": f"{namespace}/{name}", **labels}


TARGET_LABELS = {
    "old chat": pod("prod", "chat-7d9c5b8f6-x2x4z", sidecar="released"),
    "new chat": pod("prod", "chat-5f6b7c8d9-qq2wz"),
    "staging": pod("staging", "chat-6c8d7f9b5-bb7kq"),
    "staging again": pod("staging", "chat-6c8d7f9b5-bb7kq", job="annotated"),
    "leader": pod("prod", "big-0"),
    "worker": pod("prod", "big-0-1"),
    # Two pods that get one address in turn, from a scrape configuration that names no namespace.
    "first tenant": {"job": "annotated", "pod": "embed-0", "instance": ADDRESS},
    "second tenant": {"job": "annotated", "pod": "rank-0", "instance": ADDRESS},
    "box": {"job": "machines", "instance": "box:9877"},
    "fresh": {"job": "machines", "instance": "fresh:9877", "sidecar": "released"},
    # What a Prometheus holds for some minutes if it missed the end of a series.
    "fresh before": {"job": "machines", "instance": "fresh:9877", "sidecar": "released"},
}


def running(model, version, headroom, pool, origin, **changes):
    """`headroom` is in GiB. The host's memory is ten times that."""
    full = full_snapshot()
    quiet = {"warnings": [], "sources": full.sources[:1], "incident_counts": [], "last_incident": None, "replica": None}
    return replace(
        full,
        launch=Launch(version, model=model),
        origin=origin,
        gpus=[replace(full.gpus[0], headroom_bytes=headroom * GIB)],
        ledger=replace(full.ledger, kv_tokens=pool),
        host=replace(full.host, tree_bytes=10 * headroom * GIB),
        **quiet | changes,
    )


def failed(snapshot, cause, counted_as=None, count=1):
    launch, now = snapshot.launch, time.time()
    mark = IncidentMark(cause, now, now, cause, "prefill", True, "", launch.model, launch.version)
    return replace(snapshot, last_incident=mark, incident_counts=[IncidentCount(counted_as or cause, True, count)])


def stages():
    """Each stage's name, and what has changed. None is a pod that is gone."""

    def placed(name, workload, namespace=None):
        labels = TARGET_LABELS[name]
        return Origin(labels["pod"], namespace or labels["namespace"], labels["pod"], "node-1", workload)

    old_chat = running(CHAT, OLD, 4, 100_000, Origin())
    new_chat = running(CHAT, NEW, 3, 90_000, placed("new chat", "chat"))
    staging = running(SMALL, NEW, 1, 50_000, placed("staging", "chat"))
    leader = running(BIG, NEW, 6, 70_000, placed("leader", "big"), replica=Replica("r", 0, 2))
    worker = running(BIG, NEW, 5, None, placed("worker", "big"), replica=Replica("r", 1, 2), phase="unknown")
    worker.should_serve = False
    first = running(SMALL, OLD, 7, 10_000, placed("first tenant", "embed", "staging"))
    second = running(BIG, NEW, 8, 20_000, placed("second tenant", "rank", "prod"))
    box = running(SMALL, OLD, 9, 30_000, Origin("box"))
    healthy = {"old chat": old_chat, "staging": staging, "staging again": staging, "leader": leader, "worker": worker}
    healthy |= {"first tenant": first, "box": box, "fresh": Snapshot(0, "load")}
    yield "start", healthy | {"fresh before": Snapshot(0, "load", launch=Launch(OLD, model=SMALL))}

    # Two in one scrape; one that was revised after it was counted; one before an upgrade in place.
    old_chat, first = failed(old_chat, "logprobs", count=2), failed(first, "host_memory", counted_as="killed")
    box = failed(box, "decode_batch")
    loading = running(CHAT, NEW, 60, None, new_chat.origin, phase="load")
    yield "before", {"old chat": old_chat, "first tenant": first, "box": box, "new chat": loading, "fresh before": None}
    yield "overlap", {"new chat": new_chat, "second tenant": second}

    [gpu] = staging.gpus
    left = replace(gpu.state, other_bytes=2 * GIB, processes=[GpuProcess(7, "leftover", None, 2 * GIB)])
    staging = replace(staging, gpus=[replace(gpu, state=left)])
    after = {"old chat": None, "first tenant": None, "staging": staging, "staging again": staging}
    history = {"last_incident": box.last_incident, "incident_counts": box.incident_counts}
    after["box"] = running(CHAT, NEW, 2, 40_000, box.origin, **history)
    after["second tenant"] = replace(second, warnings=[Forecast("stalled", "", "")])
    yield "after", after | {"leader": replace(leader, phase="down"), "worker": replace(worker, phase="down")}


@dataclass
class Sidecar:
    # No test asks for what is stored.
    store: None = None
    present: Snapshot | None = None

    def snapshot(self):
        if self.present is None:
            raise HTTPException(503)
        return self.present


class Fleet:
    def __init__(self, stack, folder):
        self._sidecars = {name: Sidecar() for name in TARGET_LABELS}
        urls = {name: stack.enter_context(serving(sidecar)) for name, sidecar in self._sidecars.items()}
        targets = [
            {"targets": [urls[name].removeprefix("http://")], "labels": labels | {"name": name}}
            for name, labels in TARGET_LABELS.items()
        ]
        as_released = {"source_labels": ["sidecar", "__name__"], "regex": f"released;{NEWER_SERIES}", "action": "drop"}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "all", "static_configs": targets, "metric_relabel_configs": [as_released]}],
        }
        # Without their waits, which test_alert_timing.py covers.
        rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())
        for rule in rules["groups"][0]["rules"]:
            rule.pop("for", None)
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        prometheus.start(stack, folder, "prometheus", config, self.address, "--storage.tsdb.path=series")
        # By stage, a moment at which Prometheus had seen all of it.
        self.times = {name: self._play(name, changes) for name, changes in stages()}

    def query(self, expr, stage="after", **chosen):
        return prometheus.query(self.address, expr, time=self.times[stage], **chosen)

    def _play(self, stage, changes):
        for name, snapshot in changes.items():
            self._sidecars[name].present = snapshot
        began, living = time.time(), {name for name, sidecar in self._sidecars.items() if sidecar.present}

        def names(expr, at=None):
            return {one["metric"]["name"] for one in prometheus.query(self.address, expr, time=at)}

        def whole_moment():
            """A scrape may time out on a busy machine, and is stored a little after its time."""
            now = time.time()
            # `increase` adds up to a scrape's worth, which must be a small part of a pod's life.
            scraped = names(f"sum_over_time(up[{int(1000 * (now - began)) + 1}ms]) >= 3", now)
            if not living <= scraped:
                return None
            eventually(lambda: names(f"timestamp(up) > {now}") == self._sidecars.keys(), "the next scrapes")
            return now if names("up == 1", now) == living else None

        return eventually(whole_moment, f"the stage {stage}")
