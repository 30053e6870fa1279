"""The probe: a vLLM plugin that measures each step from inside the worker.

It runs in vLLM's Python, 3.9 or later, and imports nothing of oomwatch. What it sends has the fields of oomwatch's
`records/probe.py`.
"""

# The entry point's name, by which VLLM_PLUGINS knows it.
NAME = "oomwatch_probe"
# Where the daemon listens. Without it the probe does nothing.
SOCKET_VARIABLE = "OOMWATCH_PROBE_SOCKET"
