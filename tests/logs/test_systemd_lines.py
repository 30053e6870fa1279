"""systemd's own lines about a unit, in the words of its release 252, and one of a later release."""

import pytest

from tests.support import vllm_log
from tests.support.logs import failures

SERVING = vllm_log.start_up() + vllm_log.ready() + vllm_log.stats(1, 0, 5)
KILLED = "chat.service: Main process exited, code=killed, status=9/KILL"


@pytest.mark.parametrize("prefix", ["", "Mar 04 10:05:00 box systemd[1]: "])
@pytest.mark.parametrize(
    ("lines", "kinds"),
    [
        ([KILLED], ["process_died"]),
        (["chat.service: Main process exited, code=exited, status=137/n/a"], ["process_died"]),
        (["chat.service: A process of this unit has been killed by the OOM killer.", KILLED], ["host_oom_kill"]),
        (["chat.service: The kernel OOM killer killed some processes in this unit.", KILLED], ["host_oom_kill"]),
        (["chat.service: systemd-oomd killed 12 process(es) in this unit.", KILLED], ["host_oom_kill"]),
        (["Stopping chat.service - vLLM server...", KILLED], []),
        (["chat.service: State 'stop-sigterm' timed out. Killing.", KILLED], []),
        (["Stopping cron.service - Regular background program processing daemon...", KILLED], ["process_died"]),
        (["Stopping oomwatch@vllm.service - oomwatch...", KILLED], ["process_died"]),
    ],
)
def test_what_systemd_says_of_the_end(prefix, lines, kinds):
    assert [each.kind for each in failures(SERVING + "".join(f"{prefix}{line}\n" for line in lines))] == kinds
