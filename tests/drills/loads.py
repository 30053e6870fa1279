"""What the drills do to a server, before its start and after it. Each function takes the Attempt."""

import contextlib
import time

import psutil

from oomwatch.records.units import GIB, MIB
from tests.support import real_vllm


def nothing(attempt):
    pass


def light(attempt):
    attempt.ask(200, 40, count=4)


def long_prompts(count, tokens, answer_tokens=20, **sampling):
    def load(attempt):
        light(attempt)
        attempt.ask(tokens, answer_tokens, count, **sampling)

    return load


def every_phase_then_logprobs(attempt):
    """One long prompt with a long answer, more tokens than the pool holds, and a prompt that asks for its logprobs."""
    attempt.ask(30000, 250)
    attempt.ask(7400, 300, count=24)
    attempt.ask(7000, 5, prompt_logprobs=1)


def many_penalties(attempt):
    light(attempt)
    attempt.ask(20, 60, count=256, frequency_penalty=0.5, top_p=0.9)


def long_prompts_beside_a_growing_neighbour(attempt):
    light(attempt)
    take = attempt.neighbour()
    for step in (GIB // 4, 32 * MIB):
        for _ in range(40):
            if not take(step):
                break
            time.sleep(0.5)
    attempt.ask(8000, 20, count=6)


def large_image(attempt):
    light(attempt)
    attempt.answers += attempt.server.describe_image(3500)


def sleep_while_a_neighbour_comes(attempt):
    light(attempt)
    attempt.answers.append(attempt.server.request("/sleep?level=1", {}))
    attempt.neighbour()(3 * GIB)
    time.sleep(2)
    attempt.answers.append(attempt.server.request("/wake_up", {}))
    if all(attempt.answers):
        light(attempt)


def steady_work_that_leaks(attempt):
    """oomwatch calls it a leak after seven minutes of serving, so the headroom must last longer."""
    while all(attempt.answers):
        attempt.ask(2000, 5)
        attempt.answers.append(attempt.server.request("/collective_rpc", {"method": "leak", "args": [str(10 * MIB)]}))


def leave_a_worker(attempt):
    """The last server hung and was killed, all but its second worker."""
    drill = attempt.drill
    previous = real_vllm.serve(attempt.environment, attempt.folder / "previous.log", drill.model, *drill.flags.split())
    server = attempt.enter_context(previous)
    assert server.wait_started()
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    (worker,) = [process for process in family if "Worker_TP1" in " ".join(process.cmdline())]
    worker.suspend()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process != worker:
                process.kill()
    server.process.wait()
