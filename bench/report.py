"""Prints Markdown tables and draws a chart, from the JSON of one or more runs of suite.py.

Where runs share a program, the last one counts.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

OURS = "subgraph_lower"
NAMES = {OURS: OURS, "eager": "eager", "inductor": "Inductor", "jax": "JAX"}
NAMES["onnxruntime"] = "ONNX Runtime"
KINDS = {  # by the first word of a program's name
    "Pointwise work and reductions": ("pointwise", "reduce", "optimizer"),
    "Attention and products": ("attention", "product"),
    "Scans and loops with state": ("scan", "loop", "step", "python"),
    "Whole models": ("model",),
}
WIN, LOSS = "#2166ac", "#d6401d"


def merge(runs):
    setting = lambda run: (run["scale"], *(run["machine"][k] for k in ("cpu", "threads", "torch")))
    if len(settings := set(map(setting, runs))) > 1:
        raise ValueError(f"these runs differ in size or machine: {sorted(settings)}")
    rows = {row["name"]: row for run in runs for row in run["programs"]}
    return {**runs[-1], "programs": list(rows.values())}


def fastest_peer(row):
    return min((who for who in row["seconds"] if who != OURS), key=row["seconds"].get)


def speedup(row):
    """The fastest peer's time over ours, or None if ours failed."""
    times = row["seconds"]
    return times[fastest_peer(row)] / times[OURS] if OURS in times else None


def compile_speedup(row):
    waits = row["first_result_seconds"]
    return waits["inductor"] / waits[OURS] if waits.keys() >= {"inductor", OURS} else None


def one_line(row):
    times = ", ".join(f"{NAMES[who]} {_ms(each)} ms" for who, each in row["seconds"].items())
    errors = "".join(f"\n  {NAMES[who]} failed: {why}" for who, why in row["errors"].items())
    return f"{row['name']:30}{_times(speedup(row)):>8}  {times}{errors}"


def markdown(results):
    rows, machine = results["programs"], results["machine"]
    ran = [who for who in NAMES if any(who in {*row["seconds"], *row["errors"]} for row in rows)]
    in_torch = [who for who in ran if who not in ("jax", "onnxruntime")]
    compilers = [who for who in ran if who != "eager"]
    speed = _table(
        ["Program", *(f"{NAMES[who]}, ms" for who in ran), "Ratio", "Share of the limit"],
        [
            [
                row["name"],
                *(_cell(row, "seconds", who, _ms) for who in ran),
                _verdict(speedup(row)) + ", in no mean" * bool(row.get("has_slow_peers")),
                _share(row, machine),
            ]
            for row in rows
        ],
    )
    costs = _table(
        [
            "Program",
            *(f"First result: {NAMES[who]}, s" for who in compilers),
            *(f"Peak: {NAMES[who]}, MB" for who in in_torch),
            "Time at 10× size",
            "Peak at 10× size, MB",
        ],
        [
            [
                row["name"],
                *(_cell(row, "first_result_seconds", who, "{:.1f}".format) for who in compilers),
                *(_cell(row, "peak_bytes", who, _megabytes) for who in in_torch),
                _times(row["larger"]["seconds"] / row["seconds"][OURS]) if "larger" in row else "",
                _cell(row, "larger", "peak_bytes", _megabytes),
            ]
            for row in rows
        ],
    )
    legend = (
        "The ratio is the fastest peer's time over ours. The limit is the peak FLOP/s, or the "
        "bandwidth of a plain pass over as much memory, whichever binds. Peak memory is what one "
        "call adds to the resident set."
    )
    failures = "\n".join(
        f"- {NAMES[who]} failed on {row['name']}: `{why.replace('`', '')[:160]}`"
        for row in rows
        for who, why in row["errors"].items()
    )
    parts = _caption(machine), summary(rows), headlines(rows), speed, legend, costs, failures
    return "\n\n".join(filter(None, parts))


def fair_ratios(rows):
    return [speedup(row) for row in rows if speedup(row) and not row.get("has_slow_peers")]


def headlines(rows):
    """The README's table."""
    lines = []
    for kind, words in KINDS.items():
        own = [row for row in rows if row["name"].startswith(words)]
        if ratios := fair_ratios(own):
            peers = [NAMES[x] for x in NAMES if x != OURS and any(x in r["seconds"] for r in own)]
            figures = statistics.geometric_mean(ratios), min(ratios)
            lines.append([kind, str(len(ratios)), ", ".join(peers), *map(_times, figures)])
    return _table(["Kind", "Programs", "Peers", "Geometric mean", "Worst"], lines) if lines else ""


def summary(rows):
    ratios, failed = fair_ratios(rows), sum(speedup(row) is None for row in rows)
    failures = f" {OURS} failed on {failed}." * bool(failed)
    if not ratios:
        return failures.strip()
    return (
        f"Geometric mean {_times(statistics.geometric_mean(ratios))} the fastest peer over "
        f"{len(ratios)} programs; slower on {sum(each < 1 for each in ratios)}; "
        f"worst {_times(min(ratios))}.{failures}"
    )


def draw(results, path):
    """Bars start at 1 on a log axis, so that half the speed looks as large as twice."""
    from matplotlib.figure import Figure

    rows = results["programs"]
    against = lambda row: NAMES[fastest_peer(row)]
    panels = [("Run time: speed-up over the fastest peer", speedup, against)]
    if any(map(compile_speedup, rows)):
        waited = lambda row: f"{row['first_result_seconds'][OURS]:.1f} s"
        panels.append(("First result: speed-up over Inductor", compile_speedup, waited))
    figure = Figure((3 + 4.2 * len(panels), 1.4 + 0.26 * len(rows)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, ratio_of, note) in zip(all_axes, panels):
        lengths = [0.0]
        for y, row in enumerate(rows):
            ratio, label = ratio_of(row), "failed" if OURS in row["errors"] else "no peer"
            lengths.append(math.log2(ratio or 1))
            colour = LOSS if lengths[-1] < 0 or OURS in row["errors"] else WIN
            axes.barh(y, lengths[-1], 0.7, color=colour)
            label = f"{_times(ratio)} ({note(row)})" if ratio else label
            axes.text(max(lengths[-1], 0) + 0.06, y, label, va="center", size=8, color=colour)
        low, high = min(math.floor(min(lengths)), -1), math.ceil(max(lengths))
        ticks = [k for k in range(low, high + 1) if k % math.ceil((high - low) / 8) == 0]
        axes.set_xticks(ticks, [f"{2.0**k:.3g}×" for k in ticks])
        axes.set_xlim(low, max(lengths) + 0.35 * (max(lengths) - low))
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(title, size=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False, labelsize=8)
    all_axes[0].set_yticks(range(len(rows)), [row["name"] for row in rows])
    all_axes[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.suptitle(summary(rows), size=10)
    figure.supxlabel(_caption(results["machine"]).replace("; ", "\n"), size=7)
    figure.savefig(path, dpi=130, facecolor="white")


def _caption(machine):
    return (
        f"{machine['cpu']}, {machine['threads']} threads, {machine['vector_bits']}-bit vectors, "
        f"{machine['flops'] / 1e9:.0f} GFLOP/s, {machine['bandwidth'] / 1e9:.0f} GB/s; "
        f"torch {machine['torch']}, {machine['compiler']}."
    )


def _share(row, machine):
    if OURS not in row["seconds"]:
        return ""
    least, limit = max(
        (row["bytes"] / row["bandwidth"], "bandwidth"), (row["flops"] / machine["flops"], "FLOP/s")
    )
    return f"{least / row['seconds'][OURS]:.0%} of {limit}"


def _cell(row, field, key, spell):
    if key in row["errors"]:
        return "fails"
    return spell(row[field][key]) if key in row.get(field, {}) else ""


def _table(header, rows):
    """A column that no row fills is left out."""
    columns = [column for column in zip(header, *rows) if any(column[1:]) or not rows]
    header, *rows = zip(*columns)
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _verdict(ratio):
    return f"**{_times(ratio)}, slower**" if ratio and ratio < 1 else _times(ratio)


def _times(ratio):
    return "failed" if ratio is None else f"{ratio:.{2 if ratio < 2 else 1}f}×"


def _ms(seconds):
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"


def _megabytes(nbytes):
    return f"{max(nbytes, 0) / 2**20:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, default=Path("suite.svg"), help="an SVG or PNG file")
    parser.add_argument("--json", type=Path, help="where to write the merged runs")
    args = parser.parse_args()
    try:
        results = merge([json.loads(path.read_text()) for path in args.runs])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(markdown(results))
    draw(results, args.chart)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
