"""Stands in for `vllm serve` in a rehearsal. What it prints and how it fails are made up.

It appends what it was started with, and each request, to the file STAND_IN_RECORD. STAND_IN is its behaviour:
`tight` runs out of memory on a long prompt above utilization 0.95, and `doomed` at any; the others are in `main`.
"""

import argparse
import http.server
import json
import os
import signal
import subprocess
import sys
import time

from tests.support import vllm_log
from tests.support.metrics_endpoint import exposition

BEHAVIOUR = os.environ.get("STAND_IN", "")
LONG_PROMPT = 1000


def record(**event):
    with open(os.environ["STAND_IN_RECORD"], "a") as file:
        file.write(json.dumps(event) + "\n")


def say(text):
    print(text, end="", flush=True)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        models = json.dumps({"data": [{"id": "served-name", "max_model_len": self.server.options.max_model_len}]})
        self.answer(200, {"/v1/models": models, "/metrics": exposition()}.get(self.path, ""))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        longest = max(map(len, body["prompt"]))
        record(
            prompt_tokens=longest, authorized=self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        )
        roomy = BEHAVIOUR == "tight" and self.server.options.gpu_memory_utilization <= 0.95
        behaviour = "" if roomy or longest < LONG_PROMPT else BEHAVIOUR
        if behaviour in ("tight", "doomed", "fussy", "broken"):
            oom = vllm_log.prefill_oom()
            say(oom.partition("torch.Out")[0] + "KeyError: 'layer'\n" if BEHAVIOUR == "broken" else oom)
            os._exit(1)
        if behaviour == "busy":
            time.sleep(3600)
        self.answer({"refusing": 400, "erring": 500}.get(behaviour, 200), "{}")

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--config", type=argparse.FileType())
    parser.add_argument("--max-model-len", type=int, default=8192)
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    options = parser.parse_known_args()[0]
    if BEHAVIOUR == "silent":
        sys.exit(0)
    if BEHAVIOUR == "misspelt":
        parser.parse_args(["--prt", "1", "--api-key", "hidden"])
    # As an engine does that outlives its server, in a session of its own.
    stray = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 3600"], start_new_session=True)
    config = options.config and options.config.read()
    record(argv=sys.argv[1:], environment=dict(os.environ), config=config, pids=[os.getpid(), stray.pid])
    say(vllm_log.start_up(arguments=f"'gpu_memory_utilization': {options.gpu_memory_utilization}"))
    if BEHAVIOUR == "unsimulated":
        with open(os.environ["GPUSIM_FAULTS"], "a") as faults:
            faults.write("cudaMallocAsync is not simulated\n")
        say(vllm_log.prefill_oom())
        sys.exit(1)
    if BEHAVIOUR == "fussy" and options.gpu_memory_utilization <= 0.95:
        sys.exit("ValueError: this fix is not supported")
    if BEHAVIOUR == "slow":
        signal.pause()
    say(vllm_log.ready())
    server = http.server.ThreadingHTTPServer((options.host, options.port), Handler)
    server.options = options
    server.serve_forever()
