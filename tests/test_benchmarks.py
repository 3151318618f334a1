"""How scripts/bench judges and reports, on made-up figures."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report
from benchmarks.model import Outcome, Rule, Sample, Target, judge

SAMPLES = {
    "kernel": [Sample(rate=10, latency_us=figure) for figure in (8, 12, 100)],
    "rsrs": [Sample(rate=figure, latency_us=2) for figure in (20, 30, 500)],
    "floor": [Sample(latency_us=1.6)] * 3,
}


@pytest.mark.parametrize(
    ("target", "figure", "met"),
    [
        (Target("rate", Rule.HIGHER, 3), 3, True),
        (Target("rate", Rule.HIGHER, 4), 3, False),
        (Target("latency_us", Rule.LOWER, 7), 6, False),
        (Target("latency_us", Rule.AT_MOST, 1.2, "floor"), 1.25, False),
        (Target("rate", Rule.AT_MOST_MORE, 25), 20, True),
        (Target("rate", Rule.HIGHER, 4, alternative=Target("latency_us", Rule.LOWER, 5)), 3, True),
    ],
)
def test_the_median_ratio_is_judged(target, figure, met):
    verdict = judge(target, SAMPLES)
    assert (verdict.figure, verdict.met) == (pytest.approx(figure), met)


def test_text_json_and_chart_agree():
    outcome = Outcome(
        "row", "a & b", "Gb", SAMPLES, [judge(Target("rate", Rule.HIGHER, 4), SAMPLES)]
    )
    assert "MISSED rate: 3x kernel (target: at least 4x)" in report.as_text(outcome)
    assert json.loads(json.dumps(report.as_json(outcome)))["targets"][0]["figure"] == 3
    assert {"a & b", "3x"} <= set(ElementTree.fromstring(chart.draw([outcome], "")).itertext())
