"""Run once before training XTrack on Wan2.1: check its VAE on masks, and store the prompt.

crossview prepare_wan --no-embed    only the check, which needs just the VAE (0.5 GB)
crossview prepare_wan               also runs the text encoder (23 GB), which nothing else loads

The check sends a moving disc through the VAE and back. No model can beat that IoU at that size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.errors import run_script
from common.files import write_json
from common.flags import flag, override, parse
from common.masks import jaccard
from common.runs import OutputConfig, open_run
from common.runtime import DeviceConfig, start
from flow import WAN, Codec
from pretrained.wan import embed_empty_prompt, load_vae
from training.checkpoint import write_tensors

DIAMETERS = (4, 8, 16, 32, 64)  # pixels, on a canvas that is 448 high in the paper
SIDE = 96
FRAMES = 5


@dataclass(frozen=True)
class PrepareWanFlags:
    """What to prepare"""

    base: str = flag(WAN, "Wan2.1, by hub name or path")
    embed: bool = flag(True, "store the empty prompt's embedding")


def moving_disc(diameter: int) -> Tensor:
    """(T, H, W) bool. It moves two pixels a frame, and is on no line of the latent grid."""
    pixels = torch.arange(SIDE)
    t, y, x = torch.meshgrid(torch.arange(FRAMES), pixels, pixels, indexing="ij")
    return torch.hypot(x - 43.3 - 2 * t, y - 45.6) < diameter / 2


@torch.no_grad()
def round_trip(codec: Codec, masks: Tensor) -> float:
    """The IoU with which masks (T, H, W) come back."""
    video = masks.expand(1, 3, -1, -1, -1) * 2.0 - 1  # (1, 3, T, H, W) in [-1, 1]
    back = codec.decode(codec.encode(video))[0].mean(0) > 0  # (T, H, W)
    return jaccard(masks.cpu().numpy(), back.cpu().numpy())


def main() -> None:
    typed = parse(__doc__, PrepareWanFlags, OutputConfig, DeviceConfig)
    flags = override(PrepareWanFlags(), typed)
    outputs = ["round-trip.json", "prompt.safetensors"]
    name = "prepare-wan" if flags.embed else "check-wan"
    with start(override(DeviceConfig(), typed)) as runtime:
        vae = load_vae(flags.base).to(runtime.device)
        with open_run(override(OutputConfig(), typed), name, vars(flags), outputs) as out:
            print(f"weights: {flags.base}\ndevice: {runtime}\ndiameter  IoU after the VAE")
            ious = {}
            for diameter in DIAMETERS:
                with runtime.autocast():
                    ious[diameter] = round_trip(vae, moving_disc(diameter).to(runtime.device))
                print(f"{diameter:8}  {ious[diameter]:.3f}", flush=True)
            write_json(out / "round-trip.json", ious)
            if flags.embed:
                prompt = {"prompt": embed_empty_prompt(flags.base)}
                write_tensors(out / "prompt.safetensors", prompt, {"method": "prompt"})
                print(f"give train.py --prompt {out / 'prompt.safetensors'}")


if __name__ == "__main__":
    run_script(main)
