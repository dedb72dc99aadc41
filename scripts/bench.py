"""Time our code against the published procedure, on the same model and in one process.

crossview bench                          every row at the papers' sizes, with random weights
crossview bench --only ttt --size 128    smaller, for a CPU

A baseline is that procedure written plainly: eager, one pair at a time, everything recomputed. A
row fails if the two results disagree. The bench_*.py files hold the rows.
"""

from common.errors import run_script
from common.files import write_json
from common.flags import override, parse
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, start
from scripts.bench_ccmp import infer_row, train_row, ttt_row
from scripts.bench_loader import loader_row
from scripts.bench_video import video_row
from scripts.bench_xtrack import curate_row, xtrack_row, xtrack_train_row
from scripts.stopwatch import BenchFlags, clean_slate, compare, describe

ROWS = {
    "ttt": ttt_row,
    "infer": infer_row,
    "train": train_row,
    "xtrack": xtrack_row,
    "xtrack-train": xtrack_train_row,
    "curate": curate_row,
    "loader": loader_row,
    "video": video_row,
}


def main() -> None:
    typed = parse(__doc__, BenchFlags, OutputConfig, DeviceConfig)
    flags = override(BenchFlags(), typed)
    results = {}
    with (
        start(override(DeviceConfig(), typed)) as runtime,
        open_run(override(OutputConfig(), typed), "bench", vars(flags), ["bench.json"]) as out,
    ):
        print(f"weights: random, at the papers' sizes; SAM 2's are real\ndevice: {runtime}")
        for name in flags.only or ROWS:
            clean_slate()
            results[name] = compare(name, ROWS[name](flags, runtime), flags.repeats, runtime)
            print(describe(name, results[name]), flush=True)
            if name == "loader" and "train" in results:  # both rows handle --batch pairs
                cores = results[name]["ours_s"] / results["train"]["ours_s"]
                results[name]["cores_to_feed_the_device"] = cores
                print(f"{cores:.2g} cores of loading feed this device")
            write_json(out / "bench.json", results)


if __name__ == "__main__":
    run_script(main)
