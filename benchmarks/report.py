"""Run every benchmark, and write all the tables and a plot.

    python -m benchmarks.report --peers DIR --peers DIR --out results
    python -m benchmarks.report --load results/*.json --out results      (no GPU needed)

The folders hold FlashInfer's modules (see benchmarks.round_trip) and what benchmarks.experts takes. A peer that is
missing is skipped by name. Ranks get a GPU each where there are enough, and are virtual otherwise.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness, layer, quantizer, round_trip, tables
from benchmarks.harness import OURS, Row
from ep_comm.ranks.launchers import detect_launcher, launched_rank

_JOBS = {"round_trip": round_trip.jobs, "quantizer": quantizer.jobs, "layer": layer.jobs}
_PARTS = (*_JOBS, "experts")


def _experts(options: argparse.Namespace) -> list[Row]:
    label = {"suite": "experts", "implementation": OURS}
    if detect_launcher():
        return [label | {"skipped": "it uses one GPU; run benchmarks.experts with no launcher"}]
    path = options.out / "experts.json"
    path.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.experts", "--json", str(path)]
    command += ["--contenders", OURS] if options.only == OURS else []
    command += ["--budget-s", str(options.budget_s)] if options.budget_s else []
    folders = [*map(str, options.peers), *filter(None, [os.environ.get("PYTHONPATH")])]
    code = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)}, stdout=2).returncode
    rows = json.loads(path.read_text()) if path.exists() else []
    return rows + ([label | {"failed": f"benchmarks.experts exited with {code}"}] if code else [])


def plot(rows: Sequence[Row], path: Path) -> None:
    """The main round trips: ours, the peer's and the floor, against the token count."""
    from matplotlib.figure import Figure

    panels: dict[str, list[Row]] = {}
    for row in tables.timed(rows, suite="main", implementation=OURS):
        panels.setdefault(f"{row['transport']}, {row['format'].replace('none', 'bf16')}", []).append(row)
    figure = Figure(figsize=(3.2 * len(panels), 3.4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, cases) in zip(all_axes, panels.items(), strict=True):
        counts = [row["tokens"] for row in cases]
        axes.plot(counts, [row["median_us"] for row in cases], "o-", label="ep_comm")
        for label, style, find in (("FlashInfer 0.7.8", "s-", tables.peer_us), ("floor", "k:", tables.floor_us)):
            if any(times := [find(rows, row) for row in cases]):
                axes.plot(counts, times, style, label=label)
        axes.set(title=title, xscale="log", yscale="log", xlabel="tokens per rank")
        axes.set_xticks(counts, map(str, counts))
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel("prepare + finalize, µs")
    all_axes[0].legend()
    first = next(iter(panels.values()))[0]
    figure.suptitle(f"{first['ranks']} {'virtual ranks on one' if first['virtual'] else 'ranks on'} {first['gpu']}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets report.md, the plot and the JSON")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--load", nargs="+", type=Path, metavar="JSON", help="report on these files, and run nothing")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.load:
        rows = [row for path in options.load for row in json.loads(path.read_text())]
    else:
        options.json = options.json or options.out / "ranks.json"
        rows = harness.run([job for part, jobs in _JOBS.items() if part in options.parts for job in jobs()], options)
        rows += _experts(options) if "experts" in options.parts else []
    text = f"# ep_comm benchmarks\n\n{tables.markdown(rows)}\n"
    if launched_rank() == 0:
        (options.out / "report.md").write_text(text)
        if tables.timed(rows, suite="main", implementation=OURS):
            plot(rows, options.out / "round_trip.png")
    harness.finish(rows, text)


if __name__ == "__main__":
    main()
