"""The gains over the baselines as an SVG bar chart, on a logarithmic scale."""

import math
from html import escape

from .model import Outcome, Rule
from .report import rounded

WIDTH, LEFT, RIGHT, TOP, STEP, BOTTOM = 820, 340, 70, 52, 26, 34
GAIN, LOSS, INK, GRID = "#2f7ed8", "#c4513b", "#24292f", "#d0d7de"


def _text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}"'
    return f'<text {place} fill="{INK}">{escape(words)}</text>'


def draw(outcomes: list[Outcome], caption: str) -> str:
    """Shows the rows whose first target is a gain."""
    bars = [
        (outcome.title, outcome.verdicts[0].figure)
        for outcome in outcomes
        if outcome.verdicts and outcome.verdicts[0].target.rule in (Rule.HIGHER, Rule.LOWER)
    ]
    gains = [gain for _, gain in bars]
    low, high = math.log10(min([0.5, *gains])), math.log10(max([10, *gains]))
    end = TOP + STEP * len(bars)

    def x(gain: float) -> float:
        return LEFT + (math.log10(gain) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {end + BOTTOM}"'
        f' width="{WIDTH}" font-family="sans-serif" role="img">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, "Times better than the baseline", size=16),
        _text(12, 40, caption, size=11),
    ]
    for tick in (10.0**power for power in range(math.ceil(low), math.floor(high) + 1)):
        parts.append(f'<path d="M{x(tick):.0f} {TOP}V{end}" stroke="{GRID}"/>')
        parts.append(_text(x(tick), end + 18, f"{tick:g}x", "middle"))
    for index, (title, gain) in enumerate(bars):
        y, (start, stop) = TOP + STEP * index, sorted((x(1), x(gain)))
        parts += [
            _text(LEFT - 8, y + 17, title, "end"),
            f'<rect x="{start:.1f}" y="{y + 4}" width="{max(stop - start, 1):.1f}" height="18"'
            f' fill="{GAIN if gain >= 1 else LOSS}"/>',
            _text(stop + 6, y + 17, f"{rounded(gain)}x"),
        ]
    return "\n".join([*parts, "</svg>", ""])
