"""Time winloaders beside stock fastai, torch and SPDL. Writes results.json and results.png."""

import argparse
import json
import platform
import tempfile
from importlib import metadata
from pathlib import Path

import psutil
import suites
import torch
import workloads
from matplotlib.figure import Figure
from measure import Rows

import winloaders
from winloaders.demo import write_sample_photos


def show(title: str, rows: Rows) -> None:
    baseline = next(iter(rows.values()))["median"]
    print(f"\n{title}")
    for name, row in rows.items():
        spread = f"({row['min']:.4g} to {row['max']:.4g})"
        ratio = f"{row['median'] / baseline:6.2f}x" if baseline else ""
        print(f"  {name:28}{row['median']:10.4g}  {spread:26}{ratio}", flush=True)


def chart(tables: dict[str, Rows], file: Path) -> None:
    heights = [len(rows) + 2 for rows in tables.values()]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, rows) in zip(panels, tables.items()):
        medians = [row["median"] for row in rows.values()]
        spread = [[abs(row[end] - row["median"]) for row in rows.values()] for end in ("min", "max")]
        ours = [name.split(",")[0] in ("serial", "threads", "fork", "spawn", "auto") for name in rows]
        panel.barh(list(rows), medians, xerr=spread, color=["tab:blue" if own else "silver" for own in ours])
        panel.invert_yaxis()
        panel.set_title(title, loc="left", fontsize=10)
    figure.savefig(file, dpi=90)


def main() -> None:
    default = [name for name in suites.ALL if name != "gpu" or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="one subfolder a class (default: sample crops)")
    parser.add_argument("--suites", nargs="+", choices=suites.ALL, default=default)
    parser.add_argument("--workloads", nargs="+", choices=workloads.ALL, default=list(workloads.ALL))
    parser.add_argument("--rows", nargs="+", help="the contenders in the steady, images and fit suites (default: all)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--size", type=float, default=1, help="the share of each full size to run (default: 1)")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    given = parser.parse_args()
    if given.photos and not given.photos.is_dir():
        parser.error(f"{given.photos} is not a folder")
    given.out.mkdir(parents=True, exist_ok=True)
    setting = {"os": platform.platform(), "python": platform.python_version(), "cores": psutil.cpu_count()}
    setting |= {name: metadata.version(name) for name in ("torch", "fastai")}
    setting |= {"workers": given.workers, "repeats": given.repeats, "size": given.size}
    tables: dict[str, Rows] = {}
    with tempfile.TemporaryDirectory() as scratch:
        source = workloads.Source(
            given.photos or write_sample_photos(Path(scratch, "photos")), Path(scratch), given.size
        )
        for name in given.suites:
            for title, rows in suites.ALL[name](given, source):
                show(title, tables.setdefault(title, rows))
                (given.out / "results.json").write_text(json.dumps({**setting, "tables": tables}, indent=1))
        winloaders.shutdown()
    chart(tables, given.out / "results.png")


if __name__ == "__main__":  # for stock spawn
    main()
