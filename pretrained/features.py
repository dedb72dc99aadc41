"""The features that curation's two checks compare. curate.py has the comparisons."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.masks import bounding_box
from common.pixels import image_tensor
from pretrained.dino import load_vit, normalise
from pretrained.vggt import load_vggt

CROP_PATCHES = 10  # along each side of the crop that the semantic check sees
CONTEXT = 1.5  # that crop's side, in lengths of the object
DENSE_PATCHES = 32  # along the longer side of a frame, where DINO stands in for VGGT


class FeatureExtractor:
    def __init__(self, dino: str, vggt: str | None, layer: int, device: torch.device) -> None:
        """vggt: its weights, or None to let DINO stand in. layer: VGGT's, whose features count."""
        self.dino = load_vit(dino).to(device)
        self.vggt = load_vggt(vggt).to(device) if vggt else None
        self.layer = layer
        self.device = device

    def pixels(self, photo: np.ndarray, patches: int, patch: int) -> Tensor:
        """(3, H, W) in [0, 1], with so many patches along the longer side."""
        height, width = photo.shape[:2]
        rows = max(1, round(patches * height / max(height, width)))
        columns = max(1, round(patches * width / max(height, width)))
        size = (columns * patch, rows * patch)
        image = np.array(Image.fromarray(photo).resize(size, Image.Resampling.BICUBIC))
        return image_tensor(image, self.device)[0]

    def dino_features(self, photo: np.ndarray, patches: int) -> Tensor:
        """(2D, h, w): an early layer, which knows colour and finish, and the last."""
        image = normalise(self.pixels(photo, patches, self.dino.cfg.patch))[None]  # (1, 3, H, W)
        maps = self.dino.early_and_late(self.dino.states(image), self.dino.grid(image))
        return torch.cat([F.normalize(m[0].float(), dim=0) for m in maps]).cpu()

    def around(self, photo: np.ndarray, mask: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """For the semantic check: the features of a crop round the object, and its mask there."""
        x0, y0, x1, y1 = bounding_box(mask) or (0, 0, 1, 1)
        reach = max(CONTEXT * max(x1 - x0, y1 - y0), 16) / 2
        centre_x = (x0 + x1) / 2
        centre_y = (y0 + y1) / 2
        rows = slice(max(0, round(centre_y - reach)), round(centre_y + reach))
        columns = slice(max(0, round(centre_x - reach)), round(centre_x + reach))
        return self.dino_features(photo[rows, columns], CROP_PATCHES), mask[rows, columns]

    def across(self, ego: np.ndarray, exo: np.ndarray) -> list[Tensor]:
        """Dense features (D, h, w) of two views of one instant, for the geometric check."""
        if not self.vggt:
            return [self.dino_features(photo, DENSE_PATCHES) for photo in (ego, exo)]
        side = self.vggt.dino.cfg.table  # 37 patches
        patch = self.vggt.dino.cfg.patch  # of 14 pixels, which makes 518

        # Each picture goes in the middle of a white square.
        squares = torch.ones(2, 3, side * patch, side * patch, device=self.device)
        windows = []  # the patches that each picture covers
        for square, photo in zip(squares, (ego, exo), strict=True):
            image = self.pixels(photo, side, patch)  # (3, H, W)
            rows, columns = self.vggt.dino.grid(image)
            top = (side - rows) // 2
            left = (side - columns) // 2
            pixel_rows = slice(top * patch, (top + rows) * patch)
            pixel_columns = slice(left * patch, (left + columns) * patch)
            square[:, pixel_rows, pixel_columns] = image
            windows.append((slice(top, top + rows), slice(left, left + columns)))

        tokens = self.vggt(squares[None], self.layer)[0]  # (2, N, D)
        patches = tokens[:, -(side**2) :].float().cpu()
        maps = patches.unflatten(1, (side, side))  # (2, side, side, D)
        return [m[window].permute(2, 0, 1) for m, window in zip(maps, windows, strict=True)]
