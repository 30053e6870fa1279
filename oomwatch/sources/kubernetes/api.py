"""The requests that oomwatch makes of the Kubernetes API. Only `create_event` writes."""

import json
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from urllib3 import BaseHTTPResponse as Response
from urllib3.util import create_urllib3_context

from oomwatch.net.client import Client, NoAnswer, read_body
from oomwatch.records.errors import UserError
from oomwatch.records.units import MIB
from oomwatch.sources.source import Unavailable

SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
TIMEOUT_SECONDS = 5.0
# A log that is silent for this long is opened again, in case the connection died unnoticed.
LOG_IDLE_SECONDS = 60.0
RETRY_SECONDS = 2.0
DENIED_RETRY_SECONDS = 5.0
MAX_ANSWER_BYTES = 4 * MIB
_HOW_TO_ALLOW = {"create events": "use `oomwatch inject --events`, or the Kustomize component `events`"}

Json = dict[str, Any]


@dataclass(eq=False)
class Denied(Unavailable):
    retry_seconds: float = DENIED_RETRY_SECONDS


class NotFound(Unavailable):
    pass


def _account_dir() -> Path:
    return Path(os.environ.get("OOMWATCH_SERVICE_ACCOUNT_DIR") or SERVICE_ACCOUNT_DIR)


def own_namespace() -> str:
    path = _account_dir() / "namespace"
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise UserError(f"cannot read the pod's namespace from {path}: {error.strerror}; give --namespace") from None


class PodApi:
    def __init__(self, namespace: str, pod: str) -> None:
        host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        if not host:
            raise UserError("--kubernetes-container works only inside a pod: KUBERNETES_SERVICE_HOST is not set")
        if not port.isdecimal() or not 0 < int(port) < 65536:
            raise UserError(f"KUBERNETES_SERVICE_PORT is not a port: {port[:20]!r}")
        self.namespace, self.name = namespace, pod
        self._account = _account_dir()
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        url = f"https://{self._address}/api/v1/namespaces/{namespace}"
        # The checks of Kubernetes' own client. Python 3.13 would add VERIFY_X509_STRICT, which refuses the CAs of older
        # EKS, GKE and MicroK8s clusters for lacking a key identifier or a key usage.
        context = create_urllib3_context()
        context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
        tls: dict[str, Any] = {"ssl_context": context, "ca_certs": str(self._account / "ca.crt")}
        self._objects, self._logs = Client(url, **tls), Client(url, streaming=True, **tls)

    def pod(self) -> Json:
        return self._read(self._request(self._objects, "get pods", f"/pods/{self.name}"))

    def events(self, uid: str) -> list[Json]:
        query = {"fieldSelector": f"involvedObject.name={self.name},involvedObject.uid={uid}", "limit": "500"}
        items = self._read(self._request(self._objects, "list events", f"/events?{urlencode(query)}")).get("items")
        return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []

    def log(self, container: str, *, follow: bool, previous: bool, since: str | None) -> Response:
        """The open response. Each line of it starts with its time."""
        query = {"container": container, "timestamps": "true"}
        query |= {name: "true" for name, wanted in (("follow", follow), ("previous", previous)) if wanted}
        query |= {"sinceTime": since} if since else {}
        idle_seconds = LOG_IDLE_SECONDS if follow else TIMEOUT_SECONDS
        return self._request(self._logs, "get pods/log", f"/pods/{self.name}/log?{urlencode(query)}", idle_seconds)

    def create_event(self, event: Json) -> None:
        body = json.dumps({"apiVersion": "v1", "kind": "Event", **event}).encode()
        self._read(self._request(self._objects, "create events", "/events", body=body))

    def _request(
        self, client: Client, permission: str, path: str, seconds: float = TIMEOUT_SECONDS, body: bytes | None = None
    ) -> Response:
        headers = {"Authorization": f"Bearer {self._token()}"} | ({"Content-Type": "application/json"} if body else {})
        try:
            response = client.open(path, seconds, headers, body)
        except NoAnswer as error:
            raise self._unreachable(error) from None
        # 409 says that an earlier try made the object.
        if response.status not in ((201, 409) if body else (200,)):
            raise self._refusal(response, permission)
        return response

    def _token(self) -> str:
        """Read for every request, because the kubelet replaces the file before the token expires."""
        path = self._account / "token"
        remedy = "Mount a service account token there, as deploy/kubernetes/sidecar does."
        try:
            token = path.read_text(errors="replace").strip()
        except OSError as error:
            raise Denied(f"cannot read {path}: {error.strerror}", remedy) from None
        if not (token and token.isascii() and token.isprintable()):
            raise Denied(f"{path} holds no token", remedy)
        return token

    def _read(self, response: Response) -> Json:
        try:
            answer = json.loads(read_body(response, MAX_ANSWER_BYTES))
        except NoAnswer as error:
            raise self._unreachable(error) from None
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            reason = f"{self._address} did not answer with a JSON object"
            raise Unavailable(reason, "Check that this is the Kubernetes API.", retry_seconds=RETRY_SECONDS)
        return answer

    def _refusal(self, response: Response, permission: str) -> Unavailable:
        try:
            message = str(self._read(response).get("message") or response.reason)[:300]
        except Unavailable:
            message = str(response.reason)
        if response.status == 401:
            return Denied(
                "the Kubernetes API rejects the service account's token",
                "Check that the account exists and that its token is a projected volume, which the kubelet renews.",
            )
        if response.status == 403:
            how = _HOW_TO_ALLOW.get(permission, "name it in the sidecar's RoleBinding")
            return Denied(
                f"denied by the Kubernetes API: {message}",
                f"Allow the pod's service account to {permission} in namespace {self.namespace}: {how}.",
            )
        if response.status == 404:
            reason = f"not found in namespace {self.namespace}: {message}"
            return NotFound(reason, "Check --pod and --namespace.", retry_seconds=DENIED_RETRY_SECONDS)
        pause = response.headers.get("Retry-After", "")
        return Unavailable(
            f"the Kubernetes API answered {response.status} to the request to {permission}: {message}",
            "If this lasts, check the API server and this node's kubelet.",
            retry_seconds=max(RETRY_SECONDS, min(float(pause), 60) if pause.isdecimal() else 0),
        )

    def _unreachable(self, error: NoAnswer) -> Unavailable:
        remedy = "Check that network policies let the pod reach the API server."
        if error.kind == "tls":
            remedy = f"Check that {self._account / 'ca.crt'} is the cluster's certificate."
        return Unavailable(f"the Kubernetes API at {self._address} {error}", remedy, retry_seconds=RETRY_SECONDS)
