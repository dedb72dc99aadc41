"""Make the papers' ablation tables with --preset nano, with the spread over seeds.

crossview ablate --table ccmp      CCMP's Table 3, and a row without the token
crossview ablate --table ttt       its Figure 7: IoU against time; with both, they share a model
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
from common.files import atomic, file_name, read_json, write_json
from common.flags import flag, override, parse
from common.runs import OutputConfig, open_run, read_record
from scoring.paired import compare

Figures = dict[str, dict[str, float]]  # by row, then by column


@dataclass(frozen=True)
class AblateFlags:
    """What to compare"""

    table: tuple[Literal["ccmp", "ttt", "xtrack"], ...] = flag(("ccmp",), "see above; repeatable")
    seeds: int = flag(3, "runs of each row", least=1)
    steps: int | None = flag(None, "updates in the last stage (default: the preset's)", least=1)
    jobs: int = flag(1, "seeds to run at once, sharing the cores", least=1)


class Table(NamedTuple):
    scenes: str  # flags of scenes.py, for the test set
    stages: list[str]  # of train.py, for each stage
    scoring: str  # of evaluate.py
    rows: dict[str, tuple[str, str]]  # each row's own flags of train.py, and of evaluate.py
    columns: dict[str, str]  # where each figure is in metrics.json


NANO = "--preset nano --val-count 16 --val-every 10000"  # the last weights are the ones scored
CCMP = Table(
    scenes="--count 12",
    stages=[NANO, f"{NANO} --stage 2"],
    scoring="",
    rows={
        "All three losses": ("", ""),
        "With test-time training": ("", "--ttt"),
        "No cycle loss": ("--cycle-weight 0", ""),
        "No auxiliary loss": ("--aux-weight 0", ""),
        "No token": ("", "--no-token"),
    },
    columns={"Ego2Exo IoU": "ego-exo iou", "Exo2Ego IoU": "exo-ego iou", "IoU": "all iou"},
)
TABLES = {
    "ccmp": CCMP,
    "ttt": CCMP._replace(
        rows={
            "T = 0": ("", ""),
            "T = 1": ("", "--ttt"),
            "T = 2": ("", "--ttt --ttt-steps 2"),
            "T = 4": ("", "--ttt --ttt-steps 4"),
        },
        columns=CCMP.columns | {"Seconds": "seconds"},
    ),
    "xtrack": Table(
        scenes="--kind still-life --count 16 --frames 5 --scale 0.2",
        stages=[f"{NANO} --method xtrack"],
        scoring="--method xtrack",
        rows={
            "I: flow and cycle": ("--row I", ""),
            "II: with alignment": ("--row II", ""),
            "III: and the negative": ("--row III", ""),
            "IV: and the crop": ("--row IV", ""),
        },
        columns={
            "Target J": "all iou",
            "Target J&F": "all jf",
            "Query view J&F": "all query_view jf",
        },
    ),
}


def run_command(script: str, flags: list[str], out: Path, jobs: int) -> float:
    """One command, unless it has finished before. Returns its seconds, from start to exit."""
    seconds_file = out / "seconds.json"
    if seconds_file.exists():
        return read_json(seconds_file)
    # Only training resumes, so that an evaluation is timed whole.
    resumes = script == "train" and not read_record(out).get("finished")
    flags = [*flags, "--out", str(out)]
    if out.exists() and not resumes:
        flags.append("--overwrite")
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


def named(stem: str, flags: str) -> str:
    """A folder is named by its flags, so that rows and tables which need the same run share it."""
    return file_name(f"{stem}{flags}".replace(" ", ""))


def one_seed(table: Table, out: Path, flags: AblateFlags, seed: int) -> Figures:
    """The seed draws the weights, the examples and the test scenes."""
    folder = out / "runs" / f"seed-{seed}"
    test = folder / named("test", table.scenes)
    run_command("scenes", f"{table.scenes} --seed {100 + seed}".split(), test, flags.jobs)
    figures = {}
    first_scores = None
    for name, (training, scoring) in table.rows.items():
        weights: list[str] = []
        for number, stage in enumerate(table.stages, start=1):
            model = folder / named(f"stage{number}", training)
            typed = f"{stage} {training} --seed {seed}".split()
            if flags.steps and number == len(table.stages):
                typed += ["--steps", str(flags.steps)]
            run_command("train", typed + weights, model, flags.jobs)
            weights = ["--checkpoint", str(model / "last.safetensors")]

        scores = folder / named("scores", training + scoring)
        typed = [*table.scoring.split(), *scoring.split(), "--data", str(test), *weights]
        seconds = run_command("evaluate", typed, scores, flags.jobs)
        metrics = read_json(scores / "metrics.json") | {"seconds": seconds}
        figures[name] = {column: look_up(metrics, keys) for column, keys in table.columns.items()}
        first_scores = first_scores or scores
        figures[name]["change"] = compare(first_scores, scores)["iou"].change
    return figures


def mean_and_std(values: list[float], sign: str = "") -> str:
    """sign: "+" to write the sign of a positive mean too."""
    places = 0 if mean(values) > 1 else 3
    text = f"{mean(values):{sign}.{places}f}"
    return f"{text} ± {stdev(values):.{places}f}" if len(values) > 1 else text


def markdown(seeds: list[Figures]) -> str:
    """A seed's rows share its test scenes, so their differences vary less than their figures."""
    rows = list(seeds[0])
    columns = [column for column in seeds[0][rows[0]] if column != "change"]
    header = ["", *columns, "Change in IoU"]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        cells = [row]
        for column in columns:
            cells.append(mean_and_std([seed[row][column] for seed in seeds]))
        changes = [seed[row]["change"] for seed in seeds]
        cells.append("" if row == rows[0] else mean_and_std(changes, "+"))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    typed = parse(__doc__, AblateFlags, OutputConfig)
    flags = override(AblateFlags(), typed)
    output = override(OutputConfig(), typed)
    tables = {name: TABLES[name] for name in flags.table}
    settings = {"tables": tables, "seeds": flags.seeds, "steps": flags.steps}
    outputs = ["runs", "table.json", "table.md"]
    with open_run(output, f"ablate-{flags.table[0]}", settings, outputs) as out:
        texts = []
        every_row: list[Figures] = [{} for _ in range(flags.seeds)]
        for table in tables.values():
            with ThreadPool(flags.jobs) as pool:
                seeds = pool.map(partial(one_seed, table, out, flags), range(flags.seeds), 1)
            texts.append(markdown(seeds))
            every_row = [before | new for before, new in zip(every_row, seeds, strict=True)]
        write_json(out / "table.json", every_row)
        text = "\n\n".join(texts)
        with atomic(out / "table.md") as file:
            file.write_text(text + "\n", "utf-8")
        print(f"{text}\nwrote {out / 'table.md'}")


if __name__ == "__main__":
    run_script(main)
