"""`uncann bench`"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from uncann.cli.output import JsonFlag, print_json, print_table, progress
from uncann.obfuscation import paths

if TYPE_CHECKING:
    from uncann.bench.measurement import Measurement

_DERIVED = (
    "gigabytes_per_second",
    "fastest_peer",
    "speedup",
    "speedup_over_separate",
    "share_of_copy",
    "share_of_sgemm",
    "share_of_saved",
    "float16_ratio",
    "allocating_ratio",
    "missed_targets",
)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _record(measurement: "Measurement") -> dict[str, Any]:
    seconds = dataclasses.asdict(measurement)
    case, sizes = seconds.pop("case"), {name: seconds.pop(name) for name in ("bytes", "saved_bytes")}
    wall = {"wall_seconds": found} if (found := seconds.pop("wall")) else {}
    derived = {name: getattr(measurement, name) for name in _DERIVED}
    return {"name": measurement.case.name, **case, **sizes, "seconds": seconds, **wall, **derived}


def _further_figures(m: "Measurement") -> list[str]:
    saved = ", ".join(f"{name} {size / 2**20:.0f}" for name, size in m.saved_bytes.items())
    figures = [
        m.sgemm and f"{m.share_of_sgemm:.2f} of SGEMM's rate",
        m.separate and f"{m.speedup_over_separate:.2f}x the separate calls",
        saved and f"MiB saved for backward: {saved}",
    ]
    return [figure for figure in figures if figure]


def _print(measurements: "list[Measurement]") -> None:
    peers = list(dict.fromkeys(name for m in measurements for name in m.peers))
    print("\nEach call allocates its outputs:")
    print_table(
        ["Case, bfloat16", "uncann", *peers, "Speed-up"],
        [
            [m.case.name, _time(m.allocating), *(_time(m.peers.get(name)) for name in peers), f"{m.speedup:.1f}x"]
            for m in measurements
        ],
    )
    refilled = [
        [
            m.case.name,
            _time(m.with_out),
            f"{m.gigabytes_per_second:.1f}",
            _time(m.copy),
            f"{m.share_of_copy:.2f}",
            f"{m.float16_ratio:.2f}x",
        ]
        for m in measurements
        if m.with_out
    ]
    if refilled:
        print("\nWith out=, beside a copy of as many bytes:")
        print_table(["Case, bfloat16", "uncann", "GB/s", "copy_", "Share", "float16"], refilled)
    if further := [[m.case.name, figure] for m in measurements for figure in _further_figures(m)]:
        print()
        print_table(["Case, bfloat16", "Also"], further, labels=2)


def _print_overheads(overheads: list[dict[str, Any]]) -> None:
    rows = [
        [o["name"], o["baseline"], _time(o["seconds"]["call"]), _time(o["seconds"]["baseline"]), f"{o['ratio']:.2f}x"]
        for o in overheads
    ]
    print()
    print_table(["Case", "Over", "Time", "Baseline", "Ratio"], rows, labels=2)


def _print_wall_times(measurements: "list[Measurement]", overheads: list[dict[str, Any]]) -> None:
    rows = [[m.case.name, name, _time(seconds)] for m in measurements for name, seconds in m.wall.items()]
    for o in overheads:
        names = {"call": "uncann", "baseline": o["baseline"]}
        rows += [[o["name"], names[name], _time(seconds)] for name, seconds in o.get("wall_seconds", {}).items()]
    if rows:
        print("\nSmall calls in a loop, with the host's time:")
        print_table(["Case, bfloat16", "Call", "Wall time"], rows, labels=2)


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORDS", help="Run the cases with all of these words, as in 'mx_quantize e2m1'. Repeatable."
        ),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Take each operator through small and large shapes.")] = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="How many samples to take the median of.")] = 31,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    json: JsonFlag = False,
) -> None:
    """Time each operator beside its peers and the machine's limit."""
    from uncann.ascend.findings import log
    from uncann.bench import machine
    from uncann.bench.cases import SWEEP
    from uncann.bench.measure import Benchmark, listed
    from uncann.bench.ratios import Ratio

    where = machine.find_device(device)
    cases: list[Any] = [*SWEEP] if sweep else listed(where)
    chosen = set()
    for words in only or [""]:
        if not (found := [case for case in cases if set(words.split()) <= set(case.name.split())]):
            raise ValueError(f"--only must have words of a case, such as {cases[0].name!r}, got {words!r}")
        chosen.update(found)
    if plot and all(isinstance(case, Ratio) for case in chosen):
        raise ValueError("--plot must have an operator's case to draw, but --only chose only ratios")
    if plot:
        from uncann.bench import plot as chart

        target = paths.destination(plot)
        chart.check_destination(plot)
        paths.check_writable(target)

    benchmark, description = Benchmark(rounds, where), machine.describe(where)
    measurements, overheads = [], []
    for case in progress([case for case in cases if case in chosen], "Measuring"):
        if isinstance(case, Ratio):
            overheads.append(case.measure(rounds, benchmark.sample, benchmark.wall))
        else:
            measurements.append(benchmark.measure(case))
    log.take()  # some cases time calls that only uncann runs, and their findings are none of the user's
    if json:
        records = [_record(m) for m in measurements]
        print_json({"machine": description, "notes": benchmark.rivals.notes, "cases": records, "overheads": overheads})
    else:
        print(machine.summary(description), *benchmark.rivals.notes, sep="\n")
        if measurements:
            _print(measurements)
        if overheads:
            _print_overheads(overheads)
        _print_wall_times(measurements, overheads)
        missed = [f"Missed: {m.case.name}, {target}" for m in measurements for target in m.missed_targets]
        over = [o for o in overheads if o["target"] and o["ratio"] > o["target"]]
        missed += [f"Missed: {o['name']}, within {o['target']:.2f}x" for o in over]
        print("", *missed or ["Every target is met."], sep="\n")
    if plot:
        chart.plot(measurements, machine.summary(description), plot)
