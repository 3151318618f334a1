"""How scripts/bench judges and reports, on made-up figures."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import chart, report
from benchmarks.model import Outcome, Rule, Sample, Target, judge
from benchmarks.rows import Row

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


def test_the_worst_round_is_kept_and_can_be_judged():
    assert judge(Target("rate", Rule.AT_MOST, 3), SAMPLES).worst == 50
    verdict = judge(Target("rate", Rule.HIGHER, 3, every_round=True), SAMPLES)
    assert (verdict.figure, verdict.worst, verdict.met) == (3, 2, False)


def test_a_further_library_is_compared_with_the_baseline_and_with_ours():
    samples = SAMPLES | {"old": [Sample(rate=20)] * 3}
    verdicts = [judge(Target("rate", Rule.REACHES, 30), samples)]
    text = " ".join(report.as_text(Outcome("row", "", "Gb", samples, verdicts)).split())
    assert "old / kernel rate 2x (2 to 2)" in text
    assert "rsrs / old rate 1.5x (1 to 25)" in text
    assert "met rate: 30 (target: at least 30)" in text


def test_a_compared_spin_reaches_only_its_own_variant(monkeypatch, tmp_path, library):
    def workload(rig):
        with rig.ends("both") as ends:
            return Sample(rate=int(ends.client.env.get("RSRS_SPIN_US", 1)))

    monkeypatch.setattr(command, "ROWS", [Row("row", "", {"a": workload, "b": workload}, [])])
    options = [f"--library={library}", f"--json={tmp_path}/json", f"--chart={tmp_path}/svg"]
    monkeypatch.setattr("sys.argv", ["bench", "--rounds=1", "--compare-spin=60", *options])
    assert command.main() == 0
    variants = json.loads((tmp_path / "json").read_text())["rows"][0]["variants"]
    rates = {name: each["median"]["rate"] for name, each in variants.items()}
    assert rates == {"a": 1, "b": 1, "spin 60 µs": 60}
