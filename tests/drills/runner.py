"""A whole drill: provoke the failure, restart with the first fix, and repeat the load."""

import shlex
from dataclasses import dataclass

from tests.drills.attempt import Attempt, Outcome
from tests.drills.catalog import Drill
from tests.support import real_vllm


@dataclass
class Result:
    drill: Drill
    failure: Outcome
    fix: dict | None
    restart: Outcome | None

    @property
    def shortfalls(self):
        """What oomwatch got wrong: its "verdict", the "restart", both or neither."""
        # The fix is for the last incident, so those before it may come again.
        cured = self.restart and self.restart.survived and set(self.restart.verdicts) <= set(self.drill.verdicts[:-1])
        held = {"verdict": self.failure.verdicts == self.drill.verdicts, "restart": cured or not self.drill.curable}
        return {name for name, holds in held.items() if not holds}

    def __str__(self):
        changes = [f"{change['name']} {change['to']}" for change in self.fix["changes"]] if self.fix else "no fix"
        restart = self.restart and ("survived" if self.restart.survived else "failed", self.restart.verdicts)
        return f"{self.drill.id} | {self.failure.verdicts} | {changes} | {restart} | wrong: {sorted(self.shortfalls)}"


def run_drill(drill, folder, recorded=False, installed=None):
    port = real_vllm.free_port()
    argv = drill.command(port, with_steps=recorded)
    failure = Attempt(drill, folder / "failure", recorded=recorded, installed=installed).run(argv, port)
    assert failure.incidents or not failure.survived, "the drill provokes nothing"
    fixes = failure.incidents[-1]["fixes"] if failure.incidents and drill.curable else []
    if not (fix := next((fix for fix in fixes if fix["command"] or _frees_gpu(fix)), None)):
        return Result(drill, failure, None, None)
    # A corrected command may begin with variables.
    argv = ["env", *shlex.split(fix["command"])] if fix["command"] else argv
    restart = Attempt(drill, folder / "restart", alone=_frees_gpu(fix), installed=installed).run(argv, port)
    return Result(drill, failure, fix, restart)


def _frees_gpu(fix):
    return any(change["name"] == "action:free_gpu" for change in fix["changes"])
