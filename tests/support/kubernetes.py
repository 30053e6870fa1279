"""A simulated Kubernetes API on loopback, for one pod whose container lives as the test says."""

import contextlib
import http.server
import json
import os
import ssl
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import trustme

NAMESPACE, POD, CONTAINER, UID = "serving", "vllm-0", "vllm", "11111111-2222-3333-4444-555555555555"


def without_cluster(env):
    """An environment in which nothing can find a cluster by itself."""
    return {name: value for name, value in env.items() if not name.startswith(("KUBE", "OOMWATCH_"))} | {
        "KUBECONFIG": os.devnull
    }


def rfc3339(seconds):
    return datetime.fromtimestamp(int(seconds), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass
class ServerRun:
    id: str
    started: float
    # (nanoseconds, text), and how many of them a rotation has taken away.
    lines: list = field(default_factory=list)
    rotated: int = 0
    ending: dict | None = None
    removed: bool = False


class FakeCluster:
    """The status and the log behave as the kubelet makes them. Use it in `with`.

    `faults` maps "pods", "pods/log", "events" or "create events" to a status to answer with, or to the bytes of a 200.
    """

    def __init__(self, folder, clock=time.time, authority=None, **container):
        self.clock = clock
        self.container = {"name": CONTAINER, "command": ["vllm", "serve", "example/model"], **container}
        self.lives, self.events, self.faults, self.requests = [], [], {}, []
        self.metadata = {"name": POD, "namespace": NAMESPACE, "uid": UID}
        self.backing_off = self.probe_passed = False
        self.frozen_status = None
        # What the kubelet says, once it has sent all lines, if it can't wait for more.
        self.cannot_follow = None
        self.node = self.address = None
        self.changed = threading.Condition()
        self.connection_era, self.last_bytes = 0, b""

        self.account = Path(folder) / "service-account"
        self.account.mkdir()
        (self.account / "namespace").write_text(NAMESPACE)
        self.rotate_token("first-token")
        authority = authority or trustme.CA()
        authority.cert_pem.write_to_path(self.account / "ca.crt")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self._server = _Server(self, context)
        self.port = self._server.server_port
        self.env = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.port),
            "OOMWATCH_SERVICE_ACCOUNT_DIR": str(self.account),
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut_connections()
        self._server.shutdown()
        self._server.server_close()

    def rotate_token(self, token):
        draft = self.account / "token.new"
        draft.write_text(token + "\n")
        draft.replace(self.account / "token")
        self.token = token

    def start(self, ago=0):
        with self.changed:
            self.lives.append(ServerRun(f"containerd://run{len(self.lives)}", self.clock() - ago))
            self.backing_off = self.probe_passed = False

    def write(self, text, at=None):
        """All lines of one call share their time, as they do under CRI-O."""
        stamp = int((self.clock() if at is None else at) * 1e9)
        with self.changed:
            self.lives[-1].lines += [(stamp, line) for line in text.encode().splitlines(keepends=True)]
            self.changed.notify_all()

    def end(self, exit_code, reason="Error"):
        with self.changed:
            life = self.lives[-1]
            times = {"startedAt": rfc3339(life.started), "finishedAt": rfc3339(self.clock())}
            life.ending = {"containerID": life.id, "exitCode": exit_code, "reason": reason, **times}
            self.changed.notify_all()

    def rotate_log(self):
        self.lives[-1].rotated = len(self.lives[-1].lines)

    def cut_connections(self, last_bytes=b""):
        with self.changed:
            self.connection_era, self.last_bytes = self.connection_era + 1, last_bytes
            self.changed.notify_all()

    def record_event(self, reason, message, container=CONTAINER, ago=0):
        subject = {"kind": "Pod", **self.metadata, "fieldPath": f"spec.containers{{{container}}}"}
        when = rfc3339(self.clock() - ago)
        self.events.append(
            {
                "reason": reason,
                "message": message,
                "involvedObject": subject,
                "firstTimestamp": when,
                "lastTimestamp": when,
            }
        )

    def freeze_status(self):
        """The API's copy stops following the kubelet, until `frozen_status` is None again."""
        self.frozen_status = self.status()

    def delete(self, grace=30):
        """The kubelet writes no status while it stops a pod's containers."""
        self.metadata |= {"deletionTimestamp": rfc3339(self.clock() + grace), "deletionGracePeriodSeconds": grace}
        self.freeze_status()

    def previous(self):
        older = self.lives if self.backing_off else self.lives[:-1]
        return older[-1] if older else None

    def status(self):
        with self.changed:
            status = {"name": CONTAINER, "restartCount": max(0, len(self.lives) - 1), "started": False, "lastState": {}}
            status["state"] = {"waiting": {"reason": "CrashLoopBackOff" if self.lives else "PodInitializing"}}
            if self.lives:
                life = self.lives[-1]
                status["containerID"] = life.id
                if not life.ending:
                    status["state"] = {"running": {"startedAt": rfc3339(life.started)}}
                    status["started"] = self.probe_passed or "startupProbe" not in self.container
                elif not self.backing_off:
                    status["state"] = {"terminated": life.ending}
            if previous := self.previous():
                status["lastState"] = {"terminated": previous.ending}
            return status

    def pod(self):
        statuses = [self.frozen_status or self.status()]
        return {
            "metadata": self.metadata,
            "spec": {"containers": [self.container], "nodeName": self.node},
            "status": {"containerStatuses": statuses, "podIP": self.address},
        }


class _Server(http.server.ThreadingHTTPServer):
    def __init__(self, cluster, context):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cluster = cluster
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        cluster, url = self.server.cluster, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/containerLogs/"):
            # The kubelet's own route, for a real API server to call.
            return self.send_log(cluster, query)
        base = f"/api/v1/namespaces/{NAMESPACE}"
        routes = {f"{base}/pods/{POD}": "pods", f"{base}/pods/{POD}/log": "pods/log", f"{base}/events": "events"}
        resource = routes.get(url.path)
        cluster.requests.append((resource, query))
        fault = cluster.faults.get(resource) if resource else 404
        if self.headers["Authorization"] != f"Bearer {cluster.token}":
            fault = 401
        if isinstance(fault, bytes):
            return self.send_body(200, fault)
        if fault:
            return self.send_json(fault, {"kind": "Status", "message": f"{resource}: {http.HTTPStatus(fault).phrase}"})
        if resource == "pods/log":
            return self.send_log(cluster, query)
        return self.send_json(200, cluster.pod() if resource == "pods" else {"items": cluster.events})

    def do_POST(self):
        cluster, event = self.server.cluster, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        cluster.requests.append(("create events", {}))
        taken = any(each.get("metadata") == event["metadata"] for each in cluster.events)
        if status := cluster.faults.get("create events") or (taken and 409):
            return self.send_json(status, {"kind": "Status", "message": f"events: {http.HTTPStatus(status).phrase}"})
        cluster.events.append(event)
        return self.send_json(201, event)

    def send_json(self, status, value):
        self.send_body(status, json.dumps(value).encode())

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def send_log(self, cluster, query):
        era = cluster.connection_era
        life = cluster.previous() if query.get("previous") == "true" else (cluster.lives or [None])[-1]
        if life is None:
            return self.send_json(400, {"kind": "Status", "message": "container is waiting to start"})
        if life.removed:
            return self.send_body(200, f"unable to retrieve container logs for {life.id}".encode())
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        since = datetime.strptime(query.get("sinceTime", rfc3339(0)), "%Y-%m-%dT%H:%M:%S%z").timestamp()
        sent = life.rotated
        while True:
            with cluster.changed:
                complaint = query.get("follow") == "true" and cluster.cannot_follow
                over = life.ending or query.get("follow") != "true" or complaint
                if era != cluster.connection_era:
                    self.close_connection = True
                    return self.send_chunk(cluster.last_bytes) if cluster.last_bytes else None
                lines, sent = life.lines[sent:], len(life.lines)
                if not lines and not over:
                    cluster.changed.wait()
            stamped = [
                f"{rfc3339(stamp // 10**9)[:-1]}.{stamp % 10**9:09}Z ".encode() * (query.get("timestamps") == "true")
                + text
                for stamp, text in lines
                if stamp // 10**9 >= since
            ]
            if stamped:
                self.send_chunk(b"".join(stamped))
            if complaint:
                self.send_chunk(complaint.encode())
            if over:
                return self.send_chunk(b"")
