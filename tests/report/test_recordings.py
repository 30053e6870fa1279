"""In every drill that ends in a failure, the chart at that moment has the figures of the text and the ledger."""

import pytest

from oomwatch.records.timeline import Timeline, mark_of
from oomwatch.records.units import GIB, MIB
from oomwatch.report.chart.build import build_chart
from oomwatch.report.wording import phase_name
from tests.drills.catalog import DRILLS
from tests.drills.test_replay import replay

ROUNDING = GIB // 50


@pytest.mark.parametrize("name", [name for name, drill in DRILLS.items() if drill.verdicts[-1][0] != "kv_exhaustion"])
def test_the_chart_agrees_with_the_report(name):
    records = replay(name, 0.3)
    incident, samples = records.incidents[-1], records.samples
    ledger, impact = incident.ledger, incident.impact
    timeline = Timeline(0, records.now, 1, samples, records.spans, records.peaks(), incidents=[mark_of(incident)])
    hover = build_chart(timeline, ledger.gpu, [incident]).hover
    index = max(index for index, (start, _) in enumerate(hover["spans"]) if start < hover["failures"][0])
    shown = {}
    for series in hover["series"]:
        shown.setdefault(series["label"], series["values"][index])

    assert hover["phases"][index] == phase_name(incident.phase, incident.stage)
    assert (shown.get("Running"), shown.get("Waiting")) == (impact.running, impact.waiting)
    assert shown.get("KV pool in use") == (impact.kv_usage and round(impact.kv_usage * 100))
    assert incident.phase not in ("prefill", "decode") or impact.running != 0
    for labels, size in [
        (["Weights"], ledger.weights_bytes),
        (["KV pool, used", "KV pool, free", "KV pool, use unknown"], ledger.kv_pool_bytes),
        (["Other processes"], ledger.other_processes_bytes),
    ]:
        assert sum(shown.get(label) or 0 for label in labels) * MIB == pytest.approx(size or 0, abs=ROUNDING), labels
    if incident.phase in ("prefill", "decode"):
        assert samples[int(incident.time) - 3].kv_pool_bytes == ledger.kv_pool_bytes
