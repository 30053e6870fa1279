"""Clusters whose CA is older than the rules that Python 3.13 enforces."""

import sys
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
import trustme
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from oomwatch.sources.kubernetes.api import PodApi
from oomwatch.sources.source import Unavailable
from tests.support.kubernetes import NAMESPACE, POD, UID, FakeCluster

DAY = timedelta(days=1)


def old_authority():
    """It has no key usage, as `openssl req -x509` made them for MicroK8s."""
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=old"),
        datetime.now(timezone.utc),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - DAY, now + DAY)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return trustme.CA.from_pem(builder.sign(key, hashes.SHA256()).public_bytes(pem), private)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    # urllib3 chooses its checks by Python's version.
    monkeypatch.setattr(urllib3.util.ssl_, "sys", SimpleNamespace(**vars(sys) | {"version_info": (3, 13)}))
    with FakeCluster(tmp_path, authority=old_authority()) as cluster:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        yield cluster


def test_an_authority_that_the_strict_rules_refuse_is_trusted(cluster):
    strict = urllib3.HTTPSConnectionPool("127.0.0.1", cluster.port, ca_certs=cluster.account / "ca.crt", retries=False)
    with pytest.raises(urllib3.exceptions.SSLError, match="key usage"):
        strict.request("GET", "/")
    assert PodApi(NAMESPACE, POD).pod()["metadata"]["uid"] == UID


def test_another_authority_of_the_same_name_is_not(cluster):
    old_authority().cert_pem.write_to_path(cluster.account / "ca.crt")
    with pytest.raises(Unavailable, match="certificate verify failed"):
        PodApi(NAMESPACE, POD).pod()
    assert cluster.requests == []


def test_the_servers_name_is_still_checked(cluster, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    with pytest.raises(Unavailable, match="mismatch"):
        PodApi(NAMESPACE, POD).pod()
    assert cluster.requests == []
