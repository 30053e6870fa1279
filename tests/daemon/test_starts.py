"""Starts, through a real daemon that is killed and started again."""

from oomwatch.records.units import GIB
from tests.support.daemon import eventually
from tests.support.starts import start_log

SECRET = "sk-4f9a1c77d2e8b605"


def test_an_upgrade_is_recorded_once_with_its_worst_peak_and_still_warns_after_a_restart(rig):
    def starts(daemon):
        return daemon.json("/api/v1/starts")["starts"]

    rig.write_log(start_log() + start_log("0.19.1", "06-01", weights=15.25, pool=5, stops=False, api_key=[SECRET]))
    rig.gpus.use(23 * GIB)
    rig.endpoint.start()
    daemon = rig.watch()
    eventually(lambda: len(found := starts(daemon)) == 2 and found[0]["worst_peak"], "both starts")
    before = starts(daemon)
    daemon.kill()
    rig.gpus.use(21 * GIB)

    again = rig.watch()
    warning = eventually(lambda: [each for each in again.status()["warnings"] if each["kind"] == "shrunk"])[0]
    assert "the weights by 1 GiB" in warning["summary"] and "5 GiB, down from 6 GiB" in again.text("/")
    new, old = starts(again)
    assert (new["id"], new["outcome"], new["worst_peak"]["used_bytes"]) == (before[0]["id"], "serving", 23 * GIB)
    assert old == before[1] and (old["version"], old["outcome"]) == ("0.19.0", "stopped")
    assert SECRET not in again.text("/api/v1/starts") + again.text("/")
