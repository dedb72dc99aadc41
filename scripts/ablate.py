"""Make one of the papers' ablation tables at small scale, with the spread over seeds.

crossview ablate --table ccmp      CCMP's Table 3, and our dense cue
crossview ablate --table ttt       its Figure 7: IoU against time, for 0 to 6 steps
crossview ablate --table xtrack    XTrack's Table 2, rows I to IV

Every cell comes from ordinary commands, which are printed as they run. To add a row, add its flags
to a table below. A killed run resumes when the same command is typed again.
"""

import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal, NamedTuple

from common.errors import UserError, run_script
from common.files import atomic, file_name, read_json, remove, write_json
from common.flags import flag, override, parse
from common.runs import OutputConfig, open_run, read_record

Figures = dict[str, dict[str, float]]  # by row, then by column


@dataclass(frozen=True)
class AblateFlags:
    """What to compare"""

    table: Literal["ccmp", "ttt", "xtrack"] = flag("ccmp", "see above")
    seeds: int = flag(3, "runs of each row", least=1)
    steps: int | None = flag(None, "updates in each stage (default: the table's)", least=1)
    jobs: int = flag(1, "seeds to run at once, sharing the cores", least=1)


class Table(NamedTuple):
    scenes: str  # flags of scenes.py, for the test set
    stages: list[str]  # of train.py, for each stage; without any, the shipped model is scored
    steps: int  # of each stage
    scoring: str  # of evaluate.py
    rows: dict[str, tuple[str, str]]  # each row's own flags of train.py, and of evaluate.py
    columns: dict[str, str]  # where each figure is in metrics.json
    headline: str = "mIoU"  # the column in which rows are compared


IOU = {"Ego2Exo IoU": "ego-exo iou", "Exo2Ego IoU": "exo-ego iou", "mIoU": "miou"}
NETWORK_ALONE = "--no-refine --no-second-look"
CUE_ALONE = "--crop 48 --no-crop-tokens"  # every row keeps the small model's colour cue
TABLES = {
    "ccmp": Table(
        "--count 5",
        [f"--size 224 --val-count 16 --val-every 1000 {s}" for s in ("", "--stage 2 --lr 1e-4")],
        40,
        NETWORK_ALONE,
        {
            "Everything": ("", "--ttt"),
            "No cycle loss": ("--cycle-weight 0", "--ttt"),
            "No auxiliary loss": ("--aux-weight 0", "--ttt"),
            "No test-time training": ("", ""),
            "No dense cue": ("--no-cue", "--ttt"),
        },
        IOU,
    ),
    "ttt": Table(
        "--count 2",
        [],
        0,
        NETWORK_ALONE,
        {f"{t} steps": ("", f"--ttt --ttt-steps {t}" if t else "") for t in range(7)},
        IOU | {"Seconds": "seconds"},
    ),
    "xtrack": Table(
        "--count 6 --frames 13 --scale 0.5",
        ["--method xtrack --second-pass 0.1 --val-count 16 --val-every 1000"],
        150,
        "--method xtrack --objects 4",
        {
            "I: flow and cycle": (f"--row I {CUE_ALONE}", ""),
            "II: with alignment": (f"--row II {CUE_ALONE}", ""),
            "III: and the negative": (f"--row III {CUE_ALONE}", ""),
            "IV: and the crop": ("--row IV", ""),
        },
        {"Target J": "all iou", "Target J&F": "all jf", "Query view J&F": "all query_view jf"},
        "Target J",
    ),
}


def run(script: str, flags: list[str], out: Path, jobs: int) -> float:
    """One command, unless it has finished before. Returns its seconds, from start to exit."""
    if not (out / "seconds.json").exists():
        if script != "train" or read_record(out).get("finished"):
            remove(out)  # only training resumes, so that an evaluation is timed whole
        flags = [*flags, "--out", str(out)]
        print("crossview", script, shlex.join(flags), flush=True)
        share = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // jobs))} if jobs > 1 else {}
        began = time.perf_counter()
        line = [sys.executable, str(Path(__file__).with_name("__main__.py")), script, *flags]
        done = subprocess.run(line, capture_output=True, env=os.environ | share)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"{script} failed in {out}: {last.removeprefix('error: ')}")
        write_json(out / "seconds.json", time.perf_counter() - began)
    return read_json(out / "seconds.json")


def look_up(metrics: Any, keys: str) -> float:
    for key in keys.split():
        metrics = metrics[key]
    return metrics


def one_seed(table: Table, out: Path, jobs: int, seed: int) -> Figures:
    """The seed draws the weights, the examples and the test scenes."""
    folder = out / "runs" / f"seed-{seed}"
    run("scenes", f"{table.scenes} --seed {100 + seed}".split(), folder / "test", jobs)
    figures = {}
    for name, (training, scoring) in table.rows.items():
        weights: list[str] = []
        for number, stage in enumerate(table.stages, start=1):
            model = folder / file_name(f"stage{number}{training}".replace(" ", ""))  # rows share it
            flags = f"{stage} {training} --steps {table.steps} --seed {seed}".split()
            run("train", flags + weights, model, jobs)
            weights = ["--checkpoint", str(model)]
        flags = [*f"{table.scoring} {scoring}".split(), "--data", str(folder / "test"), *weights]
        scores = folder / file_name(name.partition(":")[0])
        seconds = run("evaluate", flags, scores, jobs)
        metrics = read_json(scores / "metrics.json") | {"seconds": seconds}
        figures[name] = {column: look_up(metrics, keys) for column, keys in table.columns.items()}
    return figures


def spread(values: list[float], sign: str = "") -> str:
    """The mean and the standard deviation."""
    places = 0 if mean(values) > 1 else 3
    text = f"{mean(values):{sign}.{places}f}"
    return f"{text} ± {stdev(values):.{places}f}" if len(values) > 1 else text


def markdown(seeds: list[Figures], changed: str) -> str:
    """A seed's rows share its test scenes, so their differences vary less than their figures."""
    rows = list(seeds[0])
    first = rows[0]
    lines = [["", *seeds[0][first], f"Change in {changed}"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        cells = [spread([seed[row][column] for seed in seeds]) for column in seeds[0][row]]
        change = spread([seed[row][changed] - seed[first][changed] for seed in seeds], "+")
        lines.append([row, *cells, change if row != first else ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    typed = parse(__doc__, AblateFlags, OutputConfig)
    flags = override(AblateFlags(), typed)
    table = TABLES[flags.table]._replace(steps=flags.steps or TABLES[flags.table].steps)
    if flags.steps and not table.stages:
        raise UserError(f"the {flags.table} table trains nothing; leave --steps out")
    name, outputs = f"ablate-{flags.table}", ["runs", "table.json", "table.md"]
    settings = {"table": table, "seeds": flags.seeds}
    with open_run(override(OutputConfig(), typed), name, settings, outputs) as out:
        with ThreadPool(flags.jobs) as pool:
            seeds = pool.map(partial(one_seed, table, out, flags.jobs), range(flags.seeds), 1)
        write_json(out / "table.json", seeds)
        text = markdown(seeds, table.headline)
        with atomic(out / "table.md") as file:
            file.write_text(text + "\n", "utf-8")
        print(f"{text}\nwrote {out / 'table.md'}")


if __name__ == "__main__":
    run_script(main)
