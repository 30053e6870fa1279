import json
import secrets
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme
import yaml

from tests.support.daemon import Rig, eventually
from tests.support.deploy_tools import attempt, free_ports, server


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@dataclass
class ApiServer:
    """A real kube-apiserver on loopback, with RBAC and Pod Security but no nodes and no controllers."""

    folder: Path
    port: int
    admin_token: str

    def attempt(self, *arguments, token=None, objects=None):
        where = ["--server", f"https://127.0.0.1:{self.port}", "--certificate-authority", self.folder / "ca.crt"]
        who = ["--token", token or self.admin_token, "--kubeconfig", self.folder / "kubeconfig"]
        files = ["--filename", "-"] if objects else []
        given = objects if isinstance(objects, str) else yaml.safe_dump_all(objects or [])
        return attempt("kubectl", *where, *who, "--cache-dir", self.folder / "cache", *arguments, *files, input=given)

    def kubectl(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apiserver")
    client_port, peer_port, port = free_ports(3)
    api = ApiServer(folder, port, secrets.token_hex(16))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{api.admin_token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()

    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    etcd = f"""--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
    apiserver = f"""--etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --allow-privileged
        --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv
        --authorization-mode=RBAC --service-account-issuer=test --kubelet-preferred-address-types=InternalIP
        --service-account-key-file=server.key --service-account-signing-key-file=server.key"""
    with server(folder, "etcd", *etcd.split()), server(folder, "kube-apiserver", *apiserver.split()):
        eventually(lambda: api.attempt("get", "--raw", "/readyz").returncode == 0, "the API server", 120)
        yield api
