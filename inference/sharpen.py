"""Clean masks from SAM 2: for the model's rough answer, and for a user's box or point.

SAM 2 sees a crop round the object, so that a small one in a large photo keeps its detail.
Boxes are (2, 2), the corners [[x0, y0], [x1, y1]] as shares of the photo's width and height.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.masks import box_of
from pretrained.sam import SIZE, Sam

SMALLEST_CROP = 96  # pixels
WHOLE = np.array([[0, 0], [1, 1]])


def surroundings(
    photo: np.ndarray, box: np.ndarray, context: float = 2.5
) -> tuple[np.ndarray, np.ndarray]:
    """A square crop round `box`, as far as the photo allows, and the crop's own box.

    context: the crop's side, in lengths of the object.
    """
    size = np.array(photo.shape[1::-1])
    side = max(context * ((box[1] - box[0]) * size).max(), SMALLEST_CROP)
    extent = np.minimum(side, size).astype(int)
    x, y = corner = (box.mean(axis=0) * size - extent / 2).clip(0, size - extent).astype(int)
    return photo[y : y + extent[1], x : x + extent[0]], np.array([corner, corner + extent]) / size


def in_pixels(box: np.ndarray, shape: tuple[int, ...]) -> list[list[int]]:
    return (box * shape[1::-1]).round().astype(int).tolist()


def cut(array: np.ndarray, box: np.ndarray) -> np.ndarray:
    (x0, y0), (x1, y1) = in_pixels(box, array.shape)
    return array[y0:y1, x0:x1]


def within(points: np.ndarray, crop: np.ndarray) -> np.ndarray:
    return (points - crop[0]) / (crop[1] - crop[0])


def put_back(logits: Tensor, crop: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A crop's logits (h, w) -> the whole photo's mask, of `shape`."""
    (x0, y0), (x1, y1) = in_pixels(crop, shape)
    mask = np.zeros(shape[:2], bool)
    if x1 > x0 and y1 > y0:
        mask[y0:y1, x0:x1] = (
            F.interpolate(logits[None, None], (y1 - y0, x1 - x0), mode="bilinear")[0, 0] > 0
        )
    return mask


def relative(logits: Tensor) -> Tensor:
    """Probabilities, scaled to 1 at their peak: a doubtful answer still points somewhere."""
    return (F.logsigmoid(logits) - F.logsigmoid(logits.max())).exp()


def likely_box(logits: Tensor) -> np.ndarray:
    return box_of((relative(logits) > 0.3).numpy())


def brightest(belief: Tensor) -> np.ndarray:
    """(1, 2): a point in the broadest bright region, as shares of the sides."""
    broad = F.avg_pool2d(F.avg_pool2d(belief[None], (1, 35), 1, (0, 17)), (35, 1), 1, (17, 0))[0]
    y, x = divmod(int((belief * broad).argmax()), belief.shape[1])
    return (np.array([[x, y]]) + 0.5) / belief.shape[::-1]


def sharpen(
    sam: Sam, photo: np.ndarray, logits: Tensor, part: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """logits: (h, w), over the box `part`. Returns SAM's mask that agrees best with them."""
    belief, box, size = relative(logits), likely_box(logits), np.array(logits.shape[::-1])

    pixels, crop = surroundings(cut(photo, part), box, context=1.4)
    # SAM's masks have a quarter of its input's side. A large object needs all that it can get.
    embedding = sam.embed(pixels, 2 * SIZE if max(pixels.shape) > SIZE / 4 else SIZE)
    proposals = (
        sam.propose(embedding, box=within(box, crop)),
        sam.propose(embedding, points=within(brightest(belief), crop)),
    )
    candidates, quality = map(torch.cat, zip(*proposals, strict=True))  # (6, s, s), (6,)

    region = tuple((crop * size).ravel().clip(0, np.tile(size, 2)))
    cropped = Image.fromarray(belief.numpy()).resize(
        list(candidates.shape[1:]), Image.Resampling.BILINEAR, region
    )
    masks, belief = candidates > 0, torch.from_numpy(np.array(cropped))
    shared = (masks * belief).sum((1, 2))
    agreement = shared / (masks.sum((1, 2)) + belief.sum() - shared + 1e-6)  # a soft IoU
    chosen = candidates[(agreement + 0.5 * quality).argmax()] + 0.4  # SAM shaves off thin parts
    return put_back(chosen, part[0] + crop * (part[1] - part[0]), shape)


def mask_from_box(sam: Sam, photo: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """corners: (2, 2), in pixels."""
    pixels, crop = surroundings(photo, box := corners / photo.shape[1::-1])
    candidates, _ = sam.propose(sam.embed(pixels), box=within(box, crop), several=False)
    return put_back(candidates[0], crop, photo.shape)


def mask_from_point(sam: Sam, photo: np.ndarray, point: np.ndarray) -> np.ndarray:
    """point: (1, 2), in pixels."""
    candidates, quality = sam.propose(sam.embed(photo), points=point / photo.shape[1::-1])
    return put_back(candidates[quality.argmax()], WHOLE, photo.shape)
