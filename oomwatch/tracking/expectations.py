"""What the watched server is meant to do and to have. The alerts compare that with what is."""

from oomwatch.engine.budget import budget_rules
from oomwatch.engine.flags import effective_float
from oomwatch.engine.replica import replica_of
from oomwatch.records.launch import Launch
from oomwatch.tracking.lifecycle import Lifecycle


def should_serve(lifecycle: Lifecycle, launch: Launch, failed: bool) -> bool:
    """Return whether it is a fault if nothing serves. `failed`: the latest run ended in a fatal incident."""
    server_run = lifecycle.server_run
    if (replica := replica_of(launch)) and replica.headless:
        # Its leader serves.
        return False
    if server_run.ending:
        # A job is meant to end.
        return failed or server_run.is_api_server or bool(server_run.run and server_run.run.is_server)
    # A sidecar starts first. Pulling vLLM's image or a model may then take any time.
    return not lifecycle.pod_watched or server_run.running or bool(server_run.restart_count)


def budget_bytes(launch: Launch, total_bytes: int | None) -> int | None:
    """Return the part of a GPU that neighbours must leave to vLLM. None where its flags claim no fixed part."""
    rules, utilization = budget_rules(launch), effective_float(launch, "--gpu-memory-utilization")
    if not total_bytes or utilization is None or rules.other_processes_inside:
        return None
    takes_what_is_free = rules.extensible and utilization >= 1
    return None if takes_what_is_free or (rules.pinned and not rules.free_check) else int(total_bytes * utilization)
