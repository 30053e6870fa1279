"""vLLM's official CUDA build on simulated GPUs, as `make install-vllm` installs it, and the requests that tests send."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oomwatch.engine import api
from oomwatch.gpusim.installation import find_installation
from oomwatch.gpusim.simulation import simulate
from oomwatch.rehearsal.prompts import Prompts
from tests.support.daemon import LOOPBACK, clean_env, eventually
from tests.support.dummy_models import write_models
from tests.support.install_vllm import home

START_SECONDS = 900
# No model of the tests has a smaller one.
VOCABULARY = 32000
SETTINGS = {
    # Or each process compiles PyTorch's and vLLM's source at every start.
    "PYTHONDONTWRITEBYTECODE": "",
    # It saves a second import in each worker.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Threads that wait for each other crawl on a machine that has other work.
    "OMP_NUM_THREADS": "1",
    # Nothing is downloaded. Without the second variable, gpt-oss fetches a vocabulary.
    "HF_HUB_OFFLINE": "1",
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,
}
# It takes the bytes that it is given on the GPUs that it sees, for as long as they fit, and answers each line.
NEIGHBOUR = """
import ctypes, sys
runtime = ctypes.CDLL(None)
for line in sys.stdin:
    gpu, size = map(int, line.split())
    print(runtime.cudaSetDevice(gpu) or runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)), flush=True)
"""


@functools.cache
def models_folder():
    folder = tempfile.mkdtemp(prefix="dummy-models-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_models(Path(folder))


@contextlib.contextmanager
def machine(version, card, count=1, pid_offset=0, **variables):
    """Yield the environment of a simulated machine. Whatever went unsimulated there fails the block."""
    assert (home(version) / "installed").exists(), f"run make install-vllm VLLM={version}"
    base = {**clean_env(), **SETTINGS, **variables}
    installation = find_installation(str(home(version) / "bin/python"))
    with simulate(installation, card, count, pid_offset, base) as simulation, tempfile.TemporaryDirectory() as cache:
        try:
            # Compile caches start empty, as in a new container: a warm one skips the tuning of kernels, and its peak.
            yield {**simulation.environment, "VLLM_CACHE_ROOT": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        finally:
            if faults := simulation.faults():
                raise RuntimeError(f"the simulation failed: {faults}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(port, model, *flags):
    return [
        "vllm",
        "serve",
        model,
        *map(str, flags),
        "--load-format",
        "dummy",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]


@contextlib.contextmanager
def ended_afterwards(process):
    """For a process that leads its own group: none of the group outlives the block."""
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def neighbour(environment):
    """Yield `take(bytes, gpu)`, by which another process takes GPU memory. It returns whether that fitted."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["python", "-c", NEIGHBOUR], env=environment, **pipes) as process:

        def take(size, gpu=0):
            print(gpu, int(size), file=process.stdin, flush=True)
            return process.stdout.readline() == "0\n"

        yield take


class Server:
    """`process` is vLLM or an ancestor of it. Each request returns its answer, or None where it failed."""

    def __init__(self, process, port, model):
        self.process, self.url, self.model = process, f"http://127.0.0.1:{port}", model
        self._prompts = Prompts(VOCABULARY)

    def wait_started(self):
        """Return whether it serves; if not, it has ended."""
        eventually(lambda: self.process.poll() is not None or self.is_healthy(), "vLLM to start", START_SECONDS)
        return self.process.poll() is None

    def is_healthy(self):
        return self.request("/health", timeout=30) is not None

    def request(self, path, body=None, timeout=600):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with LOOPBACK.open(request, timeout=timeout) as response:
                return json.loads(response.read() or "true")
        except OSError:
            return None

    def complete(self, prompt_tokens, max_tokens, count=1, **sampling):
        """Send `count` different prompts at once."""
        prompts = [self._prompts.tokens(prompt_tokens) for _ in range(count)]
        bodies = [api.prompts_body(api.COMPLETIONS, self.model, [prompt], max_tokens, sampling) for prompt in prompts]
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(functools.partial(self.request, api.COMPLETIONS), bodies))

    def describe_image(self, side):
        return [self.request(api.CHAT, api.images_body(self.model, [self._prompts.png(side)], 5, {}))]


@contextlib.contextmanager
def serve(environment, log, model, *flags, wrapper=(), cwd=None):
    """Yield the Server as soon as it is launched. Its output goes to the file `log`."""
    port = free_port()
    with open(log, "wb") as output:
        options = {"stdout": output, "stderr": output, "env": environment, "cwd": cwd or models_folder()}
        process = subprocess.Popen([*wrapper, *command(port, model, *flags)], start_new_session=True, **options)
    with ended_afterwards(process):
        yield Server(process, port, model)
