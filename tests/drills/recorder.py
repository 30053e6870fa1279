"""`python recorder.py FILE` runs the command in RECORDED_COMMAND, and writes all that can be seen of it to FILE.

The format is that of oomwatch/sources/recording.py, with Unix times. vLLM's per-step lines go only to the file, so
that they stay an independent account. The command is in a variable so that this process doesn't look like vLLM.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.request

from oomwatch.engine.logs.stats import STEP_MARK
from oomwatch.sources.local import local_runners
from oomwatch.sources.recording import event_of

SCRAPE_SECONDS = 0.25


def scrape(url, write):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        time.sleep(SCRAPE_SECONDS)
        with contextlib.suppress(OSError), opener.open(f"{url}/metrics", timeout=10) as response:
            write("metrics", re.sub(r"(?m)^(#|.*_(bucket|created)\b).*\n", "", response.read().decode()))


def main(file):
    argv, lock = json.loads(os.environ["RECORDED_COMMAND"]), threading.Lock()

    def write(kind, value):
        with lock:
            print(json.dumps({"t": time.time(), kind: value}), file=file, flush=True)

    def observe(observation):
        for kind, fields in event_of(observation, time.time()).items():
            write(kind, fields)

    server = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    write("pid", server.pid)
    signal.signal(signal.SIGTERM, lambda *_: (write("stop", {}), server.terminate()))
    url = f"http://127.0.0.1:{argv[argv.index('--port') + 1]}"
    for runner in local_runners(vllm_url=url, pid=server.pid, gpus=[], clock=time.time, emit=observe):
        runner.start()
    threading.Thread(target=scrape, args=(url, write), daemon=True).start()
    for line in server.stdout:
        text = line.decode(errors="replace").rstrip("\n")
        write("step" if STEP_MARK in text else "log", text)
        if STEP_MARK not in text:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    write("exit", server.wait())
    # The last readings show the GPU after the exit.
    time.sleep(1.2)
    lock.acquire()
    return server.returncode if server.returncode >= 0 else 128 - server.returncode


if __name__ == "__main__":
    with open(sys.argv[1], "w") as output:
        status = main(output)
    sys.exit(status)
