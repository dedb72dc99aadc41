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
QUICK_CCMP = "--size 224 --val-count 16 --val-every 1000"
NETWORK_ALONE = "--no-refine --no-second-look"
CUE_ALONE = "--crop 48 --no-crop-tokens"  # every row keeps the small model's colour cue
TABLES = {
    "ccmp": Table(
        scenes="--count 5",
        stages=[f"{QUICK_CCMP} {stage}" for stage in ("", "--stage 2 --lr 1e-4")],
        steps=40,
        scoring=NETWORK_ALONE,
        rows={
            "Everything": ("", "--ttt"),
            "No cycle loss": ("--cycle-weight 0", "--ttt"),
            "No auxiliary loss": ("--aux-weight 0", "--ttt"),
            "No test-time training": ("", ""),
            "No dense cue": ("--no-cue", "--ttt"),
        },
        columns=IOU,
    ),
    "ttt": Table(
        scenes="--count 2",
        stages=[],
        steps=0,
        scoring=NETWORK_ALONE,
        rows={f"{t} steps": ("", f"--ttt --ttt-steps {t}" if t else "") for t in range(7)},
        columns=IOU | {"Seconds": "seconds"},
    ),
    "xtrack": Table(
        scenes="--count 6 --frames 13 --scale 0.5",
        stages=["--method xtrack --second-pass 0.1 --val-count 16 --val-every 1000"],
        steps=150,
        scoring="--method xtrack --objects 4",
        rows={
            "I: flow and cycle": (f"--row I {CUE_ALONE}", ""),
            "II: with alignment": (f"--row II {CUE_ALONE}", ""),
            "III: and the negative": (f"--row III {CUE_ALONE}", ""),
            "IV: and the crop": ("--row IV", ""),
        },
        columns={
            "Target J": "all iou",
            "Target J&F": "all jf",
            "Query view J&F": "all query_view jf",
        },
        headline="Target J",
    ),
}


def run_command(script: str, flags: list[str], out: Path, jobs: int) -> float:
    """One command, unless it has finished before. Returns its seconds, from start to exit."""
    seconds_file = out / "seconds.json"
    if seconds_file.exists():
        return read_json(seconds_file)
    # Only training resumes, so that an evaluation is timed whole.
    resumes = script == "train" and not read_record(out).get("finished")
    if not resumes:
        remove(out)
    flags = [*flags, "--out", str(out)]
    print("crossview", script, shlex.join(flags), flush=True)
    environment = dict(os.environ)
    if jobs > 1:
        cores = os.cpu_count() or 1
        environment["OMP_NUM_THREADS"] = str(max(1, cores // jobs))

    began = time.perf_counter()
    command = [sys.executable, str(Path(__file__).with_name("__main__.py")), script, *flags]
    done = subprocess.run(command, capture_output=True, env=environment)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().split("\n")[-1]
        raise UserError(f"{script} failed in {out}: {last_line.removeprefix('error: ')}")
    seconds = time.perf_counter() - began
    write_json(seconds_file, seconds)
    return seconds


def look_up(metrics: Any, keys: str) -> float:
    """keys: a path into metrics.json, such as "all iou"."""
    for key in keys.split():
        metrics = metrics[key]
    return metrics


def one_seed(table: Table, out: Path, jobs: int, seed: int) -> Figures:
    """The seed draws the weights, the examples and the test scenes."""
    folder = out / "runs" / f"seed-{seed}"
    run_command("scenes", f"{table.scenes} --seed {100 + seed}".split(), folder / "test", jobs)
    figures = {}
    for name, (training, scoring) in table.rows.items():
        weights: list[str] = []
        for number, stage in enumerate(table.stages, start=1):
            # Named by its flags, so that rows which train alike share it.
            model = folder / file_name(f"stage{number}{training}".replace(" ", ""))
            flags = f"{stage} {training} --steps {table.steps} --seed {seed}".split()
            run_command("train", flags + weights, model, jobs)
            weights = ["--checkpoint", str(model)]
        flags = f"{table.scoring} {scoring}".split()
        flags += ["--data", str(folder / "test"), *weights]
        scores = folder / file_name(name.partition(":")[0])
        seconds = run_command("evaluate", flags, scores, jobs)
        metrics = read_json(scores / "metrics.json") | {"seconds": seconds}
        figures[name] = {column: look_up(metrics, keys) for column, keys in table.columns.items()}
    return figures


def mean_and_std(values: list[float], sign: str = "") -> str:
    """sign: "+" to write the sign of a positive mean too."""
    places = 0 if mean(values) > 1 else 3
    text = f"{mean(values):{sign}.{places}f}"
    return f"{text} ± {stdev(values):.{places}f}" if len(values) > 1 else text


def markdown(seeds: list[Figures], headline: str) -> str:
    """A seed's rows share its test scenes, so their differences vary less than their figures."""
    rows = list(seeds[0])
    first = rows[0]
    columns = list(seeds[0][first])
    header = ["", *columns, f"Change in {headline}"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        cells = [row]
        for column in columns:
            cells.append(mean_and_std([seed[row][column] for seed in seeds]))
        changes = [seed[row][headline] - seed[first][headline] for seed in seeds]
        cells.append("" if row == first else mean_and_std(changes, "+"))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    typed = parse(__doc__, AblateFlags, OutputConfig)
    flags = override(AblateFlags(), typed)
    table = TABLES[flags.table]
    if flags.steps:
        if not table.stages:
            raise UserError(f"the {flags.table} table trains nothing; leave --steps out")
        table = table._replace(steps=flags.steps)
    output = override(OutputConfig(), typed)
    settings = {"table": table, "seeds": flags.seeds}
    outputs = ["runs", "table.json", "table.md"]
    with open_run(output, f"ablate-{flags.table}", settings, outputs) as out:
        run_seed = partial(one_seed, table, out, flags.jobs)
        with ThreadPool(flags.jobs) as pool:
            seeds = pool.map(run_seed, range(flags.seeds), chunksize=1)
        write_json(out / "table.json", seeds)
        text = markdown(seeds, table.headline)
        with atomic(out / "table.md") as file:
            file.write_text(text + "\n", "utf-8")
        print(f"{text}\nwrote {out / 'table.md'}")


if __name__ == "__main__":
    run_script(main)
