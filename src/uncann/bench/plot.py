"""The benchmark as a chart. Needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from uncann.bench.measurement import Measurement

_COLOURS = {
    "copy_": "#222222",
    "uncann, out=": "#0b5cad",
    "uncann": "#5aa9e6",
    "torch.compile": "#e69f00",
    "eager": "#999999",
    "torchao": "#cc79a7",
    "liger": "#009e73",
}


def check_destination(path: Path) -> None:
    """Refuse now what `plot` would fail on after minutes of measuring."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot must name an image file, such as .png, .svg or .pdf, got {str(path)!r}")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"--plot must name a file in a folder that exists, got {str(path)!r}")


def plot(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 1.6 + 0.7 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    times = [{"copy_": m.copy, "uncann, out=": m.with_out, "uncann": m.allocating, **m.peers} for m in measurements]
    height = 0.85 / len(_COLOURS)
    for place, (name, colour) in enumerate(_COLOURS.items()):
        taken = {row: seconds.get(name) for row, seconds in enumerate(times)}
        rates = {row: measurements[row].bytes / time / 1e9 for row, time in taken.items() if time}
        if rates:
            bars = axes.barh(
                [row + place * height for row in rates], list(rates.values()), height, color=colour, label=name
            )
            axes.bar_label(bars, fmt="%.1f", fontsize=6, padding=2)
    axes.set_yticks([row + 0.35 for row in range(len(measurements))], [m.case.name for m in measurements])
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set_xlabel("GB/s, bfloat16 (more is better)")
    figure.suptitle(title, fontsize=9, parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, dpi=150)
