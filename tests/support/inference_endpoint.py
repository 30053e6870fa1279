"""A made-up vLLM that keeps what it is sent, and answers as it is told."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.metrics_endpoint import exposition

HANG, HANG_UP = "hang", "hang up"
OK = 200, {"usage": {"prompt_tokens": 1}}


class InferenceEndpoint:
    """`answer(path, body)` returns a status with its JSON, HANG or HANG_UP. `figures()` returns the metrics, or None."""

    def __init__(self):
        self.url, self.posts = None, []
        # How many prompts hang now, and how many did at the arrival of each post.
        self.hanging, self.hanging_before = 0, []
        self.models = 200, {"data": [{"id": "served-name", "max_model_len": 4096}]}
        self.answer = lambda path, body: OK
        self.figures = dict
        self.changed = threading.Condition()

    def sent(self, name):
        """The bodies of the load of that name."""
        return [body for _, headers, body in self.posts if headers["X-Request-Id"].startswith(f"rehearse-{name}-")]

    def metrics(self):
        if (figures := self.figures()) is None:
            return 404, {"detail": "Not Found"}
        first_tokens = f'vllm:time_to_first_token_seconds_count{{engine="0",model_name="m"}} {figures.pop("first_tokens", 0)}\n'  # fmt: skip
        return 200, exposition(model="m", **figures) + first_tokens

    def hang(self, prompts):
        with self.changed:
            self.hanging += prompts
            self.changed.notify_all()


@contextmanager
def inference_endpoint():
    endpoint = InferenceEndpoint()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*(endpoint.models if self.path == "/v1/models" else endpoint.metrics()))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with endpoint.changed:
                endpoint.posts.append((self.path, self.headers, body))
                endpoint.hanging_before.append(endpoint.hanging)
            answer = endpoint.answer(self.path, body)
            if answer == HANG:
                endpoint.hang(len(body["prompt"]))
                with suppress(ConnectionError):
                    self.rfile.read()
                endpoint.hang(-len(body["prompt"]))
            elif answer != HANG_UP:
                self.reply(*answer)

        def reply(self, status, value):
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield endpoint
        finally:
            server.shutdown()
