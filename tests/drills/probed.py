"""A real vLLM under `oomwatch run --probe`, and the trial of it that CI runs too."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

from oomwatch.records.units import MIB
from tests.drills.catalog import CARD_24, SHORT
from tests.support import real_vllm
from tests.support.daemon import Daemon, eventually

SMALL = "Qwen/Qwen2.5-0.5B-Instruct"
PLUGINS = str(Path(__file__).with_name("plugins"))


@contextlib.contextmanager
def run_probed(folder, environment, *command):
    arguments = ["run", "--probe", "--listen", "127.0.0.1:0", "--data-dir", folder / "data", "--", *command]
    options = {"cwd": real_vllm.models_folder(), "start_new_session": True, "stdin": subprocess.PIPE}
    daemon = Daemon(folder, arguments, environment, **options)
    with real_vllm.ended_afterwards(daemon.process):
        yield daemon.wait_ready()


@contextlib.contextmanager
def serve_probed(folder, environment, model, flags):
    port = real_vllm.free_port()
    with run_probed(folder, environment, *real_vllm.command(port, model, *flags.split())) as daemon:
        server = real_vllm.Server(daemon.process, port, model)
        assert server.wait_started(), daemon.err[-3000:]
        daemon.wait_source("probe", "up")
        yield server, daemon


def steps_led_by(daemon, name, since, count=1):
    def found():
        steps = [step for step in daemon.timeline(since - 2)["steps"] if name in step["requests"][0]["id"]]
        return len(steps) >= count and steps

    return eventually(found, f"the steps of {name}")


def serve_whatever_befalls_the_probe(folder, version):
    """All the while, every hook of the probe raises."""
    flags = f"{SHORT} --max-num-batched-tokens 4096 --worker-extension-cls faulty_probe.Extension"
    with (
        real_vllm.machine(version, CARD_24, VLLM_SERVER_DEV_MODE="1", PYTHONPATH=PLUGINS) as environment,
        serve_probed(folder, environment, SMALL, flags) as (server, daemon),
    ):
        began = time.time()
        assert all(server.complete(1000, 1, request_id="scored", prompt_logprobs=1))
        (step,) = steps_led_by(daemon, "scored", began)
        assert (step["phase"], step["work"], step["prefill_tokens"]) == ("prefill", "logprobs", 1000)
        # At least the logits: two bytes for each of 152,064 words.
        assert 290 * MIB < step["working_bytes"] < 1600 * MIB

        watcher = next(each for each in psutil.Process(daemon.process.pid).children() if "-c" in each.cmdline())
        watcher.suspend()

        def socket_is_full():
            assert all(server.complete(50, 10, 8, request_id=f"{time.time()}{'é' * 200}"))
            return server.request("/collective_rpc", {"method": "dropped_steps"})["results"][0]

        eventually(socket_is_full, "the socket to fill", 300)
        watcher.kill()
        assert all(server.complete(50, 10))
        daemon.wait_ready(starts=2).wait_source("probe", "up")
        began = time.time()
        assert all(server.complete(3000, 1, request_id="afterwards"))
        assert steps_led_by(daemon, "afterwards", began)[0]["work"] == "prefill"

        (raised,) = server.request("/collective_rpc", {"method": "hooks_that_raised"})["results"]
        assert {"_disarm", "_after_warm_up", "_begin", "_end_if_whole", "enter", "flush"} <= set(raised)
        assert server.request("/collective_rpc", {"method": "let_the_probe_turn_off"})
        assert "turned itself off" in daemon.wait_source("probe", "down")["reason"]
        assert all(server.complete(50, 10))
        assert ((daemon.out + daemon.err).count("the probe turned itself off ("), daemon.incidents()) == (1, [])
