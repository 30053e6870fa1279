"""The probe: a vLLM plugin that measures each step from inside the worker.

It runs in vLLM's Python, 3.9 or later, and imports nothing of oomwatch. What it sends has the fields of oomwatch's
`records/probe.py`.
"""

# The entry point's name, by which VLLM_PLUGINS knows it.
NAME = "oomwatch_probe"
# Where the daemon listens. Without it the probe does nothing.
SOCKET_VARIABLE = "OOMWATCH_PROBE_SOCKET"
# The releases whose source was read. A later one may read the peak counter where the probe resets it.
OLDEST, NEWEST_MINOR = (0, 8, 5), (0, 35)
# With the value 1, the probe tries other releases too.
ANY_VERSION_VARIABLE = "OOMWATCH_PROBE_ANY_VERSION"
