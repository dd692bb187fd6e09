"""Put runs in one table: a row for each configuration, with the mean ± the standard deviation over its seeds.

python -m nanoaudio.runs runs/sweep/* [--csv table.csv] [--plot curves.png]
"""

import codecs
import csv
import json
import os
import statistics
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nanoaudio import plots, storage
from nanoaudio.console import InputError, as_a_command, new_parser, printable, say

# Runs that differ only in these are repeats of one setting.
_INCIDENTAL = "seed out resume overwrite keep log_every save_minutes tensorboard nprocs cache_gb".split()
_USUAL_FIGURES = ["cer", "rouge_l", "loss"]  # a run that names none follows the first of these that it has

Row = dict[str, Any]


class Result(NamedTuple):
    """Of one run."""

    name: str
    settings: dict[str, str]
    figures: dict[str, float]
    rows: list[Row]  # of metrics.jsonl


Groups = dict[tuple[tuple[str, str], ...], list[Result]]  # by the names and values of the settings that differ


def _json_lines(path: Path) -> list[Row]:
    """A run that is still going may have written half of the last."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def _read(folder: Path) -> Result:
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    rows = _json_lines(folder / "metrics.jsonl")
    validations = [row for row in rows if row.get("val_loss") is not None and not row.get("val_collapsed")]
    usual = next((name for name in _USUAL_FIGURES if validations and f"val_{name}" in validations[0]), "loss")
    figure = f"val_{settings.get('best_by', usual)}"
    summary = json.loads((folder / "summary.json").read_bytes()) if (folder / "summary.json").exists() else {}
    if "best_step" in summary:
        best = {name.removeprefix("best_"): value for name, value in summary.items() if name.startswith("best_")}
    else:  # as in release 0.3 and before
        sign = -1 if figure == "val_rouge_l" else 1
        best = min(validations, key=lambda row: (sign * row[figure], row["val_loss"]), default={})

    figures = {name: value for name, value in best.items() if name.partition("/")[0] == figure}
    figures |= {"best_step": best["step"]} if best else {}
    figures["minutes"] = rows[-1]["seconds"] / 60
    for code in _json_lines(folder / "versions.jsonl")[-1:]:
        settings |= {"commit": str(code["commit"])[:7], "edited": code["edited"] or "no"}
    settings["finished"] = summary.get("finished", rows[-1]["step"] >= settings["steps"])
    if summary.get("time_limit"):  # each seed then has its own number of steps
        settings |= {"time_limit": summary["time_limit"], "steps": "-", "val_every": "-"}
    texts = {name: ",".join(value) if isinstance(value, list) else str(value) for name, value in settings.items()}
    return Result(folder.name, {name: text for name, text in texts.items() if name not in _INCIDENTAL}, figures, rows)


def read_results(paths: list[Path]) -> list[Result]:
    """Of every run in or under these folders."""
    logs = dict.fromkeys(log.resolve() for path in paths for log in sorted(path.rglob("metrics.jsonl")))
    for path in paths:
        if not any(path.rglob("metrics.jsonl")):
            say(f"warning: {path} holds no run, and is left out")
    results = []
    for log in logs:
        try:
            results.append(_read(log.parent))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            say(f"warning: {log.parent} has no step yet, or its logs are damaged, and is left out")
    if not results:
        raise InputError("found no run; give the folders that training wrote, as in runs/sweep/*")
    return results


def by_setting(results: list[Result]) -> Groups:
    """The runs under each combination of the settings that differ."""
    names = dict.fromkeys(name for result in results for name in result.settings)
    differing = [name for name in names if len({result.settings.get(name) for result in results}) > 1]
    groups = defaultdict(list)
    for result in results:
        groups[tuple((name, result.settings.get(name, "-")) for name in differing)].append(result)
    return groups


def table(groups: Groups, for_csv: bool) -> list[list[str]]:
    """In a CSV file, each mean and each deviation has a column of its own."""
    figures = dict.fromkeys(name for result in chain(*groups.values()) for name in result.figures)
    suffixes = ["", "_std"] if for_csv else [""]
    lines = [["name", *dict(next(iter(groups))), "runs", *(name + suffix for name in figures for suffix in suffixes)]]
    for setting, repeats in groups.items():
        shared_name = os.path.commonprefix([result.name for result in repeats]).rstrip("-_")
        line = [shared_name or "-", *dict(setting).values(), str(len(repeats))]
        for name in figures:
            values = [result.figures[name] for result in repeats if name in result.figures]
            mean = _number(statistics.fmean(values)) if values else ""
            spread = _number(statistics.stdev(values)) if len(values) > 1 else ""
            line += [mean, spread] if for_csv else [f"{mean} ± {spread}" if spread else mean]
        lines.append(line)
    return lines


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or one that holds runs")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table to this file")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the runs' curves together")
    parser.add_argument("--overwrite", action="store_true", help="replace a table or a plot that is yours or edited")
    args = parser.parse_intermixed_args(argv)
    if args.csv and args.csv.suffix != ".csv":
        raise InputError(f"--csv {args.csv}: give a name that ends in .csv")
    groups = by_setting(read_results(args.runs))

    lines = table(groups, for_csv=False)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(printable("  ".join(map(str.ljust, line, widths)).rstrip()))
    if args.csv:
        with storage.replacing_named(args.csv, b"", args.overwrite) as file:
            csv.writer(codecs.getwriter("utf-8")(file)).writerows(table(groups, for_csv=True))
    if args.plot:
        curves = {" ".join(map("=".join, setting)): [run.rows for run in groups[setting]] for setting in groups}
        with storage.replacing_named(args.plot, b"\x89PNG", args.overwrite) as file:
            plots.curves(file, curves)


if __name__ == "__main__":
    main()
