import json
import os
import ssl

import pytest
import trustme

from oomwatch.engine.weights import weight_bytes
from oomwatch.records.errors import UserError
from oomwatch.records.launch import Launch
from oomwatch.records.shape import Stored
from oomwatch.sources.model_files import local_shape
from oomwatch.sources.model_reader import read_model
from tests.support.hub import isolate, reread_variables, safetensors_header, serve_hub
from tests.support.model_configs import decoder, write_model

CONFIG = decoder("llama", 2, 64, 256, 4, 4, 1024, 128, tie_word_embeddings=True)
BASE = "/org/model/resolve/main/"
FIRST = {"model.embed_tokens.weight": ("F32", [1024, 64]), "model.layers.0.mlp.weight": ("F32", [1000, 64])}
SECOND = {
    "model.layers.1.mlp.qweight": ("I32", [1000, 8]),
    "model.layers.2.next_token_head.weight": ("BF16", [9999]),
    "lm_head.weight": ("F32", [1024, 64]),
}
STORED = Stored(float_elements=64000, packed_bytes=32000)
FILES = {
    "config.json": json.dumps(CONFIG).encode(),
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": safetensors_header(FIRST) + bytes(2**21),
    # A header longer than the first read.
    "2.safetensors": safetensors_header(SECOND | {f"mtp.{number}": ("BF16", [1]) for number in range(2000)}),
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path / "home")


def use(hub, monkeypatch):
    hub.files.update({BASE + name: data for name, data in FILES.items()})
    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    monkeypatch.delenv("HF_HUB_OFFLINE")


@pytest.fixture
def hub(isolated, monkeypatch):
    with serve_hub() as hub:
        use(hub, monkeypatch)
        yield hub


def read(model="org/model", **flags):
    reread_variables()
    return read_model(
        str(model), Launch(model=str(model), flags={f"--{k.replace('_', '-')}": v for k, v in flags.items()})
    )


def write_files(folder, files=FILES):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def cache(tmp_path, files):
    repository = tmp_path / "home/hub/models--org--model"
    write_files(repository / "refs", {"main": b"abc123"})
    write_files(repository / "snapshots/abc123", files)


def test_headers_give_the_weights_without_what_vllm_skips(tmp_path):
    shape, notes = read(write_files(tmp_path / "model"))
    assert (shape.checkpoint.layers, notes) == (STORED, [])
    embeddings, positions = 1024 * 64 * 2, 128 * 16 * 2
    assert weight_bytes(shape, Launch()) == pytest.approx(64000 * 2 + 32000 + embeddings + positions, abs=1)


def test_an_older_checkpoint_keeps_its_quantization_in_another_file(tmp_path):
    shape, _ = read(write_files(tmp_path / "model", FILES | {"quantize_config.json": b'{"bits": 4, "group_size": 32}'}))
    assert (shape.quantization.method, shape.quantization.bits) == ("gptq", 4.5)


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ({"2.safetensors": b"version https://git-lfs"}, "has no safetensors header"),
        ({"2.safetensors": FILES["2.safetensors"][:999]}, "has no safetensors header"),
        ({"2.safetensors": (8).to_bytes(8, "little") + b'{"a": 1}'}, "is no tensor"),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}'}, "outside the model"),
    ],
)
def test_bad_headers_fall_back_on_the_shape(tmp_path, broken, reason):
    shape, (note,) = read(write_files(tmp_path / "model", FILES | broken))
    assert shape.checkpoint is None and reason in note


def test_half_a_download_is_not_taken_for_the_whole(tmp_path):
    folder = write_files(tmp_path / "model")
    (folder / "2.safetensors").unlink()
    assert read(folder)[0].checkpoint is None


def test_the_commands_overrides_change_the_config(tmp_path):
    overrides = '{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'
    assert read(write_model(tmp_path / "model", CONFIG), hf_overrides=overrides)[0].max_positions == 512


def test_local_shape_reads_a_folder_or_the_cache(tmp_path):
    cache(tmp_path, {"config.json": FILES["config.json"]})
    assert local_shape("org/model") == local_shape(write_model(tmp_path / "model", CONFIG))
    assert local_shape("org/model").layers == 2


@pytest.mark.parametrize(
    "folder", ["models/org--m-2.5/snapshots/master", "hub/models/org/m-2___5", "models/org/m-2.5", "hub/org/m-2___5"]
)
def test_modelscopes_cache_is_read_in_each_of_its_layouts(tmp_path, folder):
    write_files(tmp_path / "home/modelscope" / folder)
    assert read("org/m-2.5")[0].checkpoint.layers == STORED
    assert local_shape("org/m-2.5").layers == 2
    with pytest.raises(UserError, match="nor a cached model"):
        read("org/m-2.5", revision="v2")


def test_of_two_caches_the_one_that_vllm_would_use_is_read(tmp_path, monkeypatch):
    cache(tmp_path, {"config.json": FILES["config.json"]})
    write_model(tmp_path / "home/modelscope/models/org/model", CONFIG | {"num_hidden_layers": 5})
    assert read()[0].layers == 2
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert read()[0].layers == 5


def test_local_shape_never_raises_waits_or_uses_the_network(tmp_path, hub):
    write_files(tmp_path / "broken", {"config.json": b"[" * 100_000})
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/config.json")
    for model in (None, "", "org/model", "../..", "a\0b", "x" * 9999, str(tmp_path / "broken"), str(tmp_path / "pipe")):
        assert local_shape(model) is None
    assert hub.requests == []


@pytest.mark.parametrize("ranges", [True, False])
def test_the_hub_supplies_config_and_headers(hub, ranges, tmp_path):
    hub.ranges = ranges
    assert read()[0].checkpoint.layers == STORED
    assert (hub.sent_bytes < 2**19) is ranges
    assert not (tmp_path / "home").exists()


def test_the_hub_completes_a_cached_config(hub, tmp_path):
    cache(tmp_path, {"config.json": FILES["config.json"]})
    del hub.files[BASE + "config.json"]
    assert read()[0].checkpoint.layers == STORED


def test_a_revision_is_one_part_of_the_path(hub):
    hub.files["/org/model/resolve/refs%2Fpr%2F1/config.json"] = json.dumps(CONFIG | {"num_hidden_layers": 5}).encode()
    assert read(revision="refs/pr/1")[0].layers == 5


def test_offline_asks_nobody(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "yes")
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        read()
    assert hub.requests == []


def test_the_token_stays_with_the_hub(hub, tmp_path):
    write_files(tmp_path / "home", {"token": b"hf_secret\n"})
    with serve_hub() as storage:
        storage.files["/blob"] = FILES["1.safetensors"]
        hub.files |= {BASE + "1.safetensors": f"{storage.url}/blob", BASE + "config.json": "/moved"}
        hub.files["/moved"] = FILES["config.json"]
        assert read()[0].checkpoint.layers == STORED
    assert {headers["Authorization"] for _, headers in hub.requests} == {"Bearer hf_secret"}
    assert [headers["Authorization"] for _, headers in storage.requests] == [None]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (401, "HTTP 401. There is no such model, or it needs HF_TOKEN or --hf-token"),
        (404, "there is no config.json of org/model"),
        (503, "HTTP 503"),
        (BASE + "config.json", "redirects"),
        ("file:///config.json", "can't fetch config.json"),
        (b"<html>", "is not JSON"),
    ],
)
def test_a_hubs_trouble_is_one_line(hub, answer, message):
    hub.files[BASE + "config.json"] = answer
    with pytest.raises(UserError, match=message):
        read()


def test_goes_through_the_proxy_unless_excepted(hub, monkeypatch):
    with serve_hub() as proxy:
        proxy.files = hub.files
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//user:p%40ss@"))
        read()
        assert hub.requests == [] and proxy.requests[0][1]["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        read()
        assert hub.requests


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_trusts_only_the_configured_authority(monkeypatch, tmp_path, variable):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serve_hub(tls) as hub:
        use(hub, monkeypatch)
        with pytest.raises(UserError, match="certificate verify failed"):
            read()
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert read()[0].layers == 2
