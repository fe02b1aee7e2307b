"""Writes the figures of one `uncann bench --json` into the benchmark page and the README. `make benchmarks` runs it.

A page keeps its prose. Each table stands between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

# ruff: noqa: RUF001

import collections
import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from uncann.bench import machine

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "docs/benchmarks.md")
FORMATS = {"e4m3": "MXFP8", "e2m1": "MXFP4", None: ""}
HEADLINE = {
    "add_rms_norm_mx_quant e4m3 4096x7168": "Add + RMSNorm + MXFP8",
    "add_rms_norm_mx_quant e2m1 4096x7168": "Add + RMSNorm + MXFP4",
    "add_rms_norm_mx_quant e4m3 1x4096": "Add + RMSNorm + MXFP8",
    "mhc_pre_sinkhorn 1024x4x4096": "mHC pre + Sinkhorn",
    "mhc_training 1024x4x4096": "mHC pre and post, forward and backward",
}
# A ratio goes in the first table that its name matches.
SUBJECTS = {
    "linear": r"mx_linear e\dm\d \d+x",
    "models": r"mx_linear|generate|prompt|decode",
    "rotation": r"rotated",
    "overheads": r"npu |vllm|compile|obfusc|copy|aclnn|\w+ (1x4096|4096x7168)$",
    "vendor": r"",
}
# The figure of an operator's case that each of its targets is about, by the target's last words.
MEASURED = {
    "x the fastest peer": ("speedup", "×"),
    "of copy_": ("share_of_copy", ""),
    "SGEMM's rate": ("share_of_sgemm", ""),
    "x of out=": ("allocating_ratio", "×"),
    "separate calls": ("speedup_over_separate", "×"),
    "saved bytes": ("share_of_saved", ""),
    "x": ("float16_ratio", "×"),
}


def table(header, rows, labels=1):
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def time(seconds):
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def shape(case):
    return case["name"].split()[-1].replace("x", " × ")


def bold(text, is_missed):
    return f"**{text}**" if is_missed else text


def is_over(ratio):
    return bool(ratio["target"]) and ratio["ratio"] > ratio["target"]


def subject(ratio):
    return next(name for name, pattern in SUBJECTS.items() if re.match(pattern, ratio["name"]))


def misses(case):
    """The figure and its unit, for each target that the case misses."""
    return {
        target: next(found for words, found in MEASURED.items() if target.endswith(words))
        for target in case["missed_targets"]
    }


def times(case, *peers):
    return [time(case["seconds"]["allocating"]), *(time(case["seconds"]["peers"].get(peer)) for peer in peers)]


def headline_cases(cases):
    return {f"{HEADLINE[case['name']]}, {shape(case)}": case for case in cases if case["name"] in HEADLINE}


def draw_headline(cases, path):
    speedups = {label: case["speedup"] for label, case in headline_cases(cases).items()}
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values()), 0.6, color="#0b5cad"), fmt="%.1f×", padding=3)
    axes.axvline(1, color="#e69f00")
    axes.set(xlabel="Speed, where the fastest peer's is 1", xmargin=0.12, yinverted=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def headline(cases):
    rows = [
        [label, *times(case, "torch.compile", "eager"), f"{case['speedup']:.1f}×"]
        for label, case in headline_cases(cases).items()
    ]
    return table(["In bfloat16", "uncann", "`torch.compile`", "Eager", "Speed-up"], rows)


def operators(cases):
    rows = []
    for case in cases:
        missed, share = {figure for figure, _ in misses(case).values()}, case["share_of_copy"]
        rows += [
            [
                f"`{case['operator']}`",
                FORMATS[case["fmt"]],
                shape(case),
                *times(case, "torch.compile", "eager", "torchao"),
                bold(f"{case['speedup']:.1f}×", "speedup" in missed),
                bold(f"{share:.2f}", "share_of_copy" in missed) if share and case["allocating_ratio"] else "",
            ]
        ]
    peers = ["`torch.compile`", "Eager", "torchao"]
    return table(["Operator", "Format", "Shape", "uncann", *peers, "Speed-up", "Share of a copy"], rows, labels=3)


def span(values):
    least, most = (f"{bound(values):.2f}" for bound in (min, max))
    return least if least == most else f"{least} to {most}"


def further(cases):
    figures = {
        "allocating_ratio": ("A large call's time over its time with `out=`", "At most 1.15"),
        "float16_ratio": ("float16's time over bfloat16's", "At most 1.3"),
        "share_of_saved": ("Training's bytes saved for backward, over the fastest peer's", "At most 0.5"),
        "speedup_over_separate": ("`mhc_step`'s speed over that of our separate calls", "1.2"),
    }
    rows = [[*words, span([case[key] for case in cases if case[key]])] for key, words in figures.items()]
    shares = [case["share_of_sgemm"] for case in cases if case["sgemm_target"]]
    rows += [["`mhc_pre_sinkhorn`'s share of SGEMM's rate, for 1024 tokens", "0.7", span(shares)]]
    return table(["Figure", "Target", "Measured"], rows)


def linear(ratios):
    speeds = collections.defaultdict(dict)
    for ratio in ratios:
        _, fmt, size = ratio["name"].split()
        speeds[FORMATS[fmt]][size.split("x")[0]] = bold(f"{1 / ratio['ratio']:.2f}", is_over(ratio))
    return table(["Tokens", *speeds["MXFP4"]], [[fmt, *row.values()] for fmt, row in speeds.items()])


def models(ratios):
    rows = [
        [
            f"`{ratio['name']}`",
            ratio["baseline"],
            time(ratio["seconds"]["call"]),
            bold(f"{1 / ratio['ratio']:.2f}×", is_over(ratio)),
            f"{1 / ratio['target']:.2g}×" if ratio["target"] else "",
        ]
        for ratio in ratios
    ]
    return table(["Case", "Beside", "Time", "Speed", "Target"], rows, labels=2)


def overheads(ratios, name_of=lambda ratio: ratio["name"]):
    groups = collections.defaultdict(list)
    for ratio in ratios:
        groups[name_of(ratio), ratio["baseline"], ratio["target"]].append(ratio)
    rows = [
        [
            f"`{name}`",
            baseline,
            bold(span([ratio["ratio"] for ratio in group]), any(map(is_over, group))),
            f"{round(target, 2):g}" if target else "",
        ]
        for (name, baseline, target), group in groups.items()
    ]
    return table(["Case", "Over", "Time", "At most"], rows, labels=2)


def operator_of(ratio):
    return match[0] if (match := re.search(r"\w*npu_\w+", ratio["name"])) else ratio["name"]


def missed(run):
    rows = [
        [f"`{case['name']}`", re.sub(r"(?<=\d)x", "×", target), f"{case[figure]:.2f}{unit}"]
        for case in run["cases"]
        for target, (figure, unit) in misses(case).items()
    ]
    for ratio in filter(is_over, run["overheads"]):
        if subject(ratio) in ("linear", "models"):
            target, found = f"{1 / ratio['target']:.2g}× the speed of", 1 / ratio["ratio"]
        else:
            target, found = f"within {round(ratio['target'], 2):g}× of", ratio["ratio"]
        rows += [[f"`{ratio['name']}`", f"{target} {ratio['baseline']}", f"{found:.2f}×"]]
    count = len(run["cases"]) + len(run["overheads"])
    return f"Of {count} cases, {len({row[0] for row in rows})} miss a target.\n\n" + table(
        ["Case", "Target", "Measured"], rows, labels=2
    )


def figures(run):
    ratios = {name: [ratio for ratio in run["overheads"] if subject(ratio) == name] for name in SUBJECTS}
    return {
        "machine": f"The run's own description: {machine.summary(run['machine'])}.",
        "headline": headline(run["cases"]),
        "operators": operators(run["cases"]),
        "further": further(run["cases"]),
        "linear": linear(ratios["linear"]),
        "models": models(ratios["models"]),
        "rotation": overheads(ratios["rotation"]),
        "overheads": overheads(ratios["overheads"]),
        "vendor": overheads(ratios["vendor"], operator_of),
        "missed": missed(run),
    }


def rewrite(text, found):
    def replace(match):
        return f"<!-- figures: {match[1]} -->\n\n{found[match[1]]}\n\n<!-- end -->"

    return re.sub(r"<!-- figures: (\w+) -->.*?<!-- end -->", replace, text, flags=re.DOTALL)


if __name__ == "__main__":
    found = figures(run := json.loads(Path(sys.argv[1]).read_bytes()))
    draw_headline(run["cases"], ROOT / "docs" / "headline.svg")
    for page in PAGES:
        (ROOT / page).write_text(rewrite((ROOT / page).read_text("utf-8"), found), "utf-8")
