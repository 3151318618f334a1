"""The outcomes as text and as JSON."""

from dataclasses import asdict
from statistics import median

from .model import Metric, Outcome, Rule, Sample, Verdict, spread, values

COLUMNS: dict[Metric, str] = {
    "rate": "rate",
    "latency_us": "latency µs",
    "p99_us": "p99 µs",
    "cpu_us": "CPU µs/op",
    "server_cpu_us": "server's CPU",
    "fast_share": "fast path",
    "bytes": "bytes",
}


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 99.95 else f"{figure:.3g}"


def _cell(samples: list[Sample], metric: Metric) -> str:
    figures = values(samples, metric)
    if not figures:
        return "-"
    if metric == "fast_share":
        return f"{median(figures):.1%}"
    return f"{rounded(median(figures))} ±{spread(figures) / 2:.0%}"


def _claim(verdict: Verdict) -> str:
    target = verdict.target
    suffix = {Rule.LOWER: "x lower than", Rule.AT_MOST_MORE: " more than"}.get(target.rule, "x")
    wanted = target.rule.value.format(rounded(target.bound))
    text = f"{rounded(verdict.figure)}{suffix} {verdict.against} (target: {wanted})"
    return f"{text}, or {_claim(verdict.alternative)}" if verdict.alternative else text


def as_text(outcome: Outcome) -> str:
    """Medians, each with half its range."""
    lines = [f"{outcome.title} [{outcome.name}]"]
    if outcome.error:
        return "\n".join([*lines, f"  FAILED: {outcome.error}", ""])
    headings = COLUMNS | {"rate": f"{outcome.unit}/s"}
    shown = [it for it in COLUMNS if any(values(each, it) for each in outcome.samples.values())]
    table = {"": [headings[metric] for metric in shown]} | {
        name: [_cell(samples, metric) for metric in shown]
        for name, samples in outcome.samples.items()
    }
    lines += [
        f"  {name:<12}" + "".join(f"{cell:>17}" for cell in row) for name, row in table.items()
    ]
    lines += [
        f"  {'met   ' if each.met else 'MISSED'} {COLUMNS[each.target.metric]}: {_claim(each)}"
        for each in outcome.verdicts
    ]
    return "\n".join([*lines, ""])


def _verdict_as_json(verdict: Verdict) -> dict[str, object]:
    return {
        "metric": verdict.target.metric,
        "rule": verdict.target.rule.name.lower(),
        "bound": verdict.target.bound,
        "against": verdict.against,
        "figure": verdict.figure,
        "met": verdict.met,
        "alternative": verdict.alternative and _verdict_as_json(verdict.alternative),
    }


def _variant_as_json(samples: list[Sample]) -> dict[str, object]:
    measured = {metric: figures for metric in COLUMNS if (figures := values(samples, metric))}
    return {
        "median": {metric: median(figures) for metric, figures in measured.items()},
        "spread": {metric: spread(figures) for metric, figures in measured.items()},
        "rounds": [asdict(sample) for sample in samples],
    }


def as_json(outcome: Outcome) -> dict[str, object]:
    return {
        "name": outcome.name,
        "title": outcome.title,
        "unit": outcome.unit,
        "error": outcome.error,
        "variants": {name: _variant_as_json(each) for name, each in outcome.samples.items()},
        "targets": [_verdict_as_json(verdict) for verdict in outcome.verdicts],
    }
