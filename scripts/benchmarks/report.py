"""The outcomes as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import median

from .model import Metric, Outcome, Rule, Sample, Verdict, ratios, spread, values

COLUMNS: dict[Metric, str] = {
    "rate": "rate",
    "latency_us": "latency µs",
    "p99_us": "p99 µs",
    "p999_us": "p99.9 µs",
    "cpu_us": "CPU µs/op",
    "server_cpu_us": "server's CPU",
    "fast_share": "fast path",
    "bytes": "bytes",
    "lanes": "lanes",
    "pair_rate": "pair's rate",
}


ALWAYS_COMPARED: tuple[Metric, ...] = ("cpu_us", "p999_us")


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 99.95 else f"{figure:.3g}"


def _cell(samples: list[Sample], metric: Metric) -> str:
    figures = values(samples, metric)
    if not figures:
        return "-"
    if metric == "fast_share":
        return f"{median(figures):.1%}"
    return f"{rounded(median(figures))} ±{spread(figures) / 2:.0%}"


def _comparisons(outcome: Outcome) -> Iterator[tuple[str, str, dict[Metric, list[float]]]]:
    """Each variant against the baseline, then the judged one against each further variant."""
    baseline, subject, *others = outcome.samples
    judged = [verdict.target.metric for verdict in outcome.verdicts] or ["rate"]
    metrics = dict.fromkeys([*judged, *ALWAYS_COMPARED])
    pairs = [(name, baseline) for name in (subject, *others)] + [(subject, it) for it in others]
    for ours, theirs in pairs:
        rounds = {it: ratios(outcome.samples[ours], outcome.samples[theirs], it) for it in metrics}
        if found := {metric: figures for metric, figures in rounds.items() if figures}:
            yield ours, theirs, found


def _ratio(metric: Metric, figures: list[float]) -> str:
    middle, lowest, highest = (rounded(pick(figures)) for pick in (median, min, max))
    return f"{COLUMNS[metric]} {middle}x ({lowest} to {highest})"


def _claim(verdict: Verdict) -> str:
    target = verdict.target
    suffix = {Rule.LOWER: "x lower than", Rule.AT_MOST_MORE: " more than"}.get(target.rule, "x")
    basis = "" if target.rule is Rule.REACHES else f"{suffix} {verdict.against}"
    wanted = (
        target.rule.value.format(rounded(target.bound)) + " in every round" * target.every_round
    )
    text = (
        f"{rounded(verdict.figure)}{basis} (target: {wanted}), worst round {rounded(verdict.worst)}"
    )
    return f"{text}, or {_claim(verdict.alternative)}" if verdict.alternative else text


def as_text(outcome: Outcome) -> str:
    """Medians, each with half its range; then ratios, each with its lowest and highest round."""
    lines = [f"{outcome.title} [{outcome.name}]"]
    if outcome.error:
        return "\n".join([*lines, f"  FAILED: {outcome.error}", ""])
    if outcome.skipped:
        return "\n".join([*lines, f"  skipped: {outcome.skipped}", ""])
    headings = COLUMNS | {"rate": f"{outcome.unit}/s"}
    shown = [it for it in COLUMNS if any(values(each, it) for each in outcome.samples.values())]
    table = {"": [headings[metric] for metric in shown]} | {
        name: [_cell(samples, metric) for metric in shown]
        for name, samples in outcome.samples.items()
    }
    lines += [
        f"  {name:<14}" + "".join(f"{cell:>17}" for cell in row) for name, row in table.items()
    ]
    lines += [
        f"  {f'{ours} / {theirs}':<28}" + ", ".join(_ratio(*each) for each in found.items())
        for ours, theirs, found in _comparisons(outcome)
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
        "worst_round": verdict.worst,
        "every_round": verdict.target.every_round,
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
        "skipped": outcome.skipped,
        "variants": {name: _variant_as_json(each) for name, each in outcome.samples.items()},
        "ratios": [
            {
                "of": ours,
                "to": theirs,
                "metric": metric,
                "median": median(figures),
                "rounds": figures,
            }
            for ours, theirs, found in _comparisons(outcome)
            for metric, figures in found.items()
        ],
        "targets": [_verdict_as_json(verdict) for verdict in outcome.verdicts],
    }
