"""What a training run leaves in its folder: the log, the best model, and the state to resume."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from common.errors import UserError
from common.files import atomic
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
    "state.safetensors",
    "log.jsonl",
    "curves.png",
    "preview.png",
    "skipped.json",
]


@dataclass
class Monitor:
    """Every rank calls it, and only the main one writes."""

    out: Path
    state: TrainingState
    validation: Validation
    speed: SpeedConfig
    runtime: Runtime
    seen: dict[str, list[str]]  # the scenes behind the model: see checkpoint.keys_to_record
    saved_at: float = field(default_factory=time.monotonic)

    def resume(self) -> None:
        """Take up any state that the folder holds."""
        state = self.state
        if (self.out / "state.safetensors").exists():
            state.load(self.out / "state.safetensors")
            self.runtime.print0(f"resuming after step {state.step}")
        if len(set(self.runtime.gather(state.step))) > 1:
            raise UserError(f"not every node sees {self.out}; put --out on a shared disk")
        if self.runtime.is_main:  # the log may have run ahead of the state
            with atomic(self.out / "log.jsonl") as unfinished:
                unfinished.write_text("".join(json.dumps(line) + "\n" for line in state.log))

    def log(self, **figures: float) -> None:
        line = {"step": self.state.step, **figures}
        self.state.log.append(line)
        if self.runtime.is_main:
            with open(self.out / "log.jsonl", "a") as file:
                print(json.dumps(line), file=file)

    def validate(self, model: CCMP | XTrack, count: int, half: bool) -> None:
        """Score the EMA on `count` examples, and keep it if it is the best so far."""
        state = self.state
        with state.using_ema():
            scores, picture = self.validation.run(count, self.speed, self.runtime)
            score = scores[self.validation.chosen_by]
            is_best = state.step > 0 and score > state.best
            if is_best:
                state.best = score
            if is_best and self.runtime.is_main:
                facts = {"step": state.step, "seen": self.seen, **scores}
                save_model(self.out / "model.safetensors", model, half, **facts)
        self.log(**scores)
        if self.runtime.is_main:
            figures = ", ".join(f"{key} {value:.3f}" for key, value in scores.items())
            tqdm.write(f"step {state.step}: {figures}{' (saved)' if is_best else ''}")
            write_image(self.out / "preview.png", picture)
            draw_curves(self.out / "curves.png", state.log)

    def save_state(self, now: bool) -> None:
        """Now, or else if it has not been saved for a while."""
        overdue = time.monotonic() - self.saved_at > self.speed.save_seconds
        if self.runtime.is_main and (now or overdue):
            self.state.save(self.out / "state.safetensors")
            self.saved_at = time.monotonic()

    def summary(self) -> str:
        name = self.validation.chosen_by
        best = self.state.best
        before = self.state.log[0][name]
        verdict = "" if best > before else ", so training did not help"
        scores = f"{name} {best:.3f}, from {before:.3f} at the start"
        return f"{self.out / 'model.safetensors'}: {scores}{verdict}"
