"""A stand-in for the Hugging Face Hub on loopback, and safetensors files without their weights."""

import contextlib
import http.server
import importlib
import json
import math
import os
import re
import threading

import huggingface_hub.constants

_BYTES = {"F32": 4, "BF16": 2, "I32": 4}


def safetensors_header(tensors):
    """`tensors` maps each name to its dtype and shape."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, self.headers))
        # As a proxy, it is asked for the whole address.
        answer = hub.files.get(re.sub(r"^http://[^/]+", "", self.path), 404)
        status, headers, body = 200, {}, answer
        if isinstance(answer, int):
            status, body = answer, b""
        elif isinstance(answer, str):
            status, headers, body = 302, {"Location": answer}, b""
        elif hub.ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            status, body = 206, answer[first : last + 1]
        hub.sent_bytes += len(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_hub(tls=None):
    """In `files`, a path's value is its content, an address to redirect to, or a status."""
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.files, hub.requests, hub.ranges, hub.sent_bytes = {}, [], True, 0
    hub.url = f"{'https' if tls else 'http'}://127.0.0.1:{hub.server_port}"
    if tls:
        hub.socket = tls.wrap_socket(hub.socket, server_side=True)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()


def isolate(monkeypatch, home):
    """No variable of the user's, and no way to the real Hub."""
    for name in [*os.environ, "HF_TOKEN", "VLLM_USE_MODELSCOPE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"]:
        if re.match(r"HF_|HUGGING|TRANSFORMERS_|MODELSCOPE_|VLLM_|CUDA_|SSL_CERT|.*_CA_BUNDLE|.*_proxy", name, re.I):
            # Setting it first undoes whatever `plan` sets later.
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(home / "modelscope"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def reread_variables():
    """huggingface_hub reads its variables once for each process."""
    importlib.reload(huggingface_hub.constants)
    huggingface_hub.close_session()
