"""The true phases of a run, from vLLM's own account of its steps, and how far a timeline agrees with them."""

import itertools
import math
import re
from collections import defaultdict

STEP = re.compile(r"Iteration\(\d+\): \d+ context requests, (\d+) context tokens, \d+ generation requests, (\d+) gen")
EDGE_SECONDS = 1.25
TICK_SECONDS = 0.1


def step_phases(lines, bursts):
    """`lines` are (time, per-step line). `bursts` are the times at which a request ended a pause.

    A step begins when the one before it ended, or when the first request after a pause was sent.
    """
    steps = [(time, match) for time, line in lines if (match := STEP.search(line)) and match.groups() != ("0", "0")]
    spans, idle_since = [], None
    for start, next_start in itertools.pairwise([*bursts, math.inf]):
        own = [(time, match) for time, match in steps if start < time <= next_start]
        if idle_since is not None and own:
            spans.append([idle_since, start, "idle"])
        for time, match in own:
            phase = "prefill" if int(match[1]) else "decode"
            if spans and spans[-1][1:] == [start, phase]:
                spans[-1][1] = time
            else:
                spans.append([start, time, phase])
            start = idle_since = time
    return spans


def with_kv_growth(spans, gauges):
    """Lay the design's definition of `kv_growth` over the steps. `gauges` are (time, usage, waiting, generating)."""
    bound, since = [], None
    for time, usage, waiting, generating in gauges:
        if since is None and usage >= 0.8999 and generating:
            since = time
        elif since is not None and usage < 0.8999 and not (usage > 0.7 and waiting):
            bound.append([since, time, "kv_growth"])
            since = None
    for since, until, _ in bound:
        pieces = [([start, min(end, since), phase], [max(start, until), end, phase]) for start, end, phase in spans]
        spans = [piece for pair in pieces for piece in pair if piece[0] < piece[1]]
    return sorted(spans + bound)


def true_phases(events):
    """`events` are a recording's, with its steps, bursts and scrapes."""

    def figure(text, name):
        return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)", text, re.MULTILINE)))

    def of_kind(kind):
        return [(event["t"], event[kind]) for event in events if kind in event]

    gauges, generated = [], 0
    for at, text in of_kind("metrics"):
        before, generated = generated, figure(text, "generation_tokens_total")
        gauges.append(
            (at, figure(text, "kv_cache_usage_perc"), figure(text, "num_requests_waiting"), generated > before)
        )
    return with_kv_growth(step_phases(of_kind("step"), [at for at, _ in of_kind("burst")]), gauges)


def agreement(truth, found):
    """By phase, the share of its time, away from its edges, in which `found` has it too. Both are (start, end, phase)."""
    hits = defaultdict(list)
    for start, end, phase in truth:
        for tick in range(int((end - start - 2 * EDGE_SECONDS) / TICK_SECONDS)):
            time = start + EDGE_SECONDS + tick * TICK_SECONDS
            hits[phase].append([name for since, until, name in found if since <= time < until] == [phase])
    return {phase: sum(ticks) / len(ticks) for phase, ticks in hits.items() if len(ticks) >= 5}
