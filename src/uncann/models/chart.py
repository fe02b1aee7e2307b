"""What `uncann eval` found, as a chart. Needs the `plot` extra."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path

from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from uncann.models.evaluation import Score

_LAYER = re.compile(r"\.(\d+)\.(.*)")
_LEAST_DIVERGENCE = 1e-6  # where the axis turns from logarithmic to linear, so that it has a place for zero
_COLOURS = [*color_sequences["tab20"][0::2], *color_sequences["tab20"][1::2], *color_sequences["tab20b"]]
"""matplotlib's own ten come first. DeepSeek-V4 has 17 kinds of linear layer."""


def shares(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """Each kind of linear layer's part, in each decoder layer, of the sum of squared relative errors.

    A layer's experts count as their mean, since each sees only some of the tokens.
    """
    squares = collections.defaultdict(list)
    for name, error in errors.items():
        if found := _LAYER.search(name):
            squares[re.sub(r"(^|\.)\d+(?=\.|$)", "", found[2]).strip("."), int(found[1])].append(error**2)
    means = {place: sum(values) / len(values) for place, values in sorted(squares.items())}
    parts: dict[str, dict[int, float]] = {}
    total = sum(means.values()) or 1
    for (kind, layer), mean in means.items():
        parts.setdefault(kind, {})[layer] = mean / total
    return parts


def _draw_divergences(axes: Axes, scores: Mapping[str, Score]) -> None:
    for (label, score), marker in zip(scores.items(), "osD^", strict=False):
        point = (score.bits_per_weight, score.kl_divergence)
        axes.plot(*point, marker, markersize=8, label=f"{label}: {score.kl_divergence:.4f}")
    divergences = [score.kl_divergence for score in scores.values()]
    axes.set_yscale("symlog", linthresh=_LEAST_DIVERGENCE, subs=range(2, 10))
    axes.set_ylim(min(divergences) / 10, max(*divergences, _LEAST_DIVERGENCE) * 10)
    axes.set_xlim(0, max(score.bits_per_weight for score in scores.values()) + 2)
    axes.set(xlabel="Bits per weight", ylabel="KL divergence, nats per token (less is better)")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", fontsize=8)


def _draw_layers(axes: Axes, label: str, score: Score) -> None:
    heights: dict[int, float] = collections.defaultdict(float)
    axes.set_prop_cycle(color=_COLOURS)
    for kind, parts in shares(score.layer_errors).items():
        axes.bar(list(parts), list(parts.values()), bottom=[heights[layer] for layer in parts], label=kind)
        for layer, part in parts.items():
            heights[layer] += part
    axes.set_ylim(0, 1.05 * max(heights.values(), default=0) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(label, fontsize=9)
    axes.set(xlabel="Decoder layer", ylabel="Share of the squared output errors")
    axes.margins(x=0.01)
    if heights:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, frameon=False, reverse=True)


def plot(scores: Mapping[str, Score], title: str, path: Path) -> None:
    """`scores` are the quantised models', by their labels."""
    figure = Figure(figsize=(12, 1.2 + 3 * len(scores)), layout="constrained")
    grid = figure.add_gridspec(len(scores), 2, width_ratios=(2, 3))
    _draw_divergences(figure.add_subplot(grid[:, 0]), scores)
    for row, (label, score) in enumerate(scores.items()):
        _draw_layers(figure.add_subplot(grid[row, 1]), label, score)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=150)
