"""What a training run leaves in its folder: the log, the best and last models, and the state."""

import json
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from common.errors import UserError
from common.files import atomic, writing
from common.runtime import Runtime
from flow import XTrack
from formats.images import write_image
from model import CCMP
from scoring.report import draw_curves
from training.checkpoint import save_model
from training.loader import SpeedConfig
from training.state import TrainingState
from training.validate import Validation

OUTPUTS = [
    "model.safetensors",
    "last.safetensors",
    "state.safetensors",
    "log.jsonl",
    "curves.png",
    "preview.png",
    "skipped.json",
]


class Destination(NamedTuple):
    """The run's folder, and the scenes that its models have seen (checkpoint.keys_to_record)."""

    folder: Path
    seen: dict[str, list[str]]
    seen_untrained: dict[str, list[str]]  # by the starting weights, if they stay the best


@dataclass
class Monitor:
    """Every rank calls it, and only the main one writes.

    As a context, it takes up any state that the folder holds, and lets SIGTERM wait for a save.
    """

    out: Destination
    state: TrainingState
    validation: Validation
    speed: SpeedConfig
    runtime: Runtime
    saved_at: float = field(default_factory=time.monotonic)
    told_to_stop: bool = False

    def __enter__(self) -> "Monitor":
        self.resume()
        self.earlier_handler = signal.signal(signal.SIGTERM, self.on_sigterm)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self.earlier_handler)

    def on_sigterm(self, *_: object) -> None:
        self.told_to_stop = True

    def resume(self) -> None:
        state = self.state
        folder = self.out.folder
        if (folder / "state.safetensors").exists():
            state.load(folder / "state.safetensors")
            self.runtime.print0(f"resuming after step {state.step}")
        if len(set(self.runtime.gather(state.step))) > 1:
            raise UserError(f"not every node sees {folder}; put --out on a shared disk")
        if self.runtime.is_main:  # the log may have run ahead of the state
            with atomic(folder / "log.jsonl") as unfinished:
                unfinished.write_text("".join(json.dumps(line) + "\n" for line in state.log))

    def log(self, **figures: float) -> None:
        line = {"step": self.state.step, **figures}
        self.state.log.append(line)
        if self.runtime.is_main:
            path = self.out.folder / "log.jsonl"
            with writing(path), open(path, "a") as file:
                print(json.dumps(line), file=file)

    def validate(self, model: CCMP | XTrack, count: int, half: bool) -> None:
        """Score the EMA on `count` examples. Keep it as the last, and as the best if it is."""
        state = self.state
        folder = self.out.folder
        if state.log and self.validation.chosen_by in state.log[-1]:
            return  # the state that was resumed had just been scored
        with state.using_ema():
            scores, picture = self.validation.run(count, self.speed, self.runtime)
            is_best = state.rank(scores[self.validation.chosen_by])
            seen = self.out.seen if state.step else self.out.seen_untrained
            facts = {"step": state.step, "seen": seen, **scores}
            if self.runtime.is_main and is_best:
                save_model(folder / "model.safetensors", model, half, **facts)
            if self.runtime.is_main and state.step:
                save_model(folder / "last.safetensors", model, half, **facts)
        self.log(**scores)
        if self.runtime.is_main:
            figures = ", ".join(f"{key} {value:.3f}" for key, value in scores.items())
            tqdm.write(f"step {state.step}: {figures}{' (best)' if is_best and state.step else ''}")
            write_image(folder / "preview.png", picture)
            draw_curves(folder / "curves.png", state.log)

    def save_state(self, now: bool) -> None:
        """Now, or if it has not been saved for a while, or before ending the run on SIGTERM."""
        stopping = any(self.runtime.gather(self.told_to_stop))  # all ranks stop at one step
        overdue = time.monotonic() - self.saved_at > self.speed.save_seconds
        if self.runtime.is_main and (now or overdue or stopping):
            self.state.save(self.out.folder / "state.safetensors")
            self.saved_at = time.monotonic()
        if stopping:
            self.runtime.print0(f"stopped after step {self.state.step}; the same command resumes")
            self.runtime.gather(None)  # torchrun would take an early exit as a cause to kill
            sys.exit(128 + signal.SIGTERM)

    def summary(self) -> str:
        name = self.validation.chosen_by
        model = self.out.folder / "model.safetensors"
        before, *later = (line[name] for line in self.state.log if name in line)
        scores = f"{name} {max(later):.3f}, from {before:.3f} at the start"
        if self.state.best_step == 0:
            return (
                f"{scores}, so training did not help: {model} holds the starting weights, "
                "and last.safetensors the trained ones"
            )
        return f"{model}: {scores}{'' if max(later) > before else ', so training did not help'}"
