"""How one object looks, from the view in which the user marked it, which is its home."""

import math

from formats import rle
from inference.footage import MatchedFootage, MatchedMasklet, Reference

TRUSTED = 0.6  # SAM 2's confidence in a mask that may be asked with
OVERLOOKED = 0.1  # the chance that a thing at home which SAM 2 did not mark is the object after all


def clarity(mask: rle.RLE | None) -> float:
    """Large and wholly in the frame is best."""
    if not mask:
        return 0
    (x0, y0), (x1, y1) = rle.box(mask)
    height, width = mask["size"]
    touches_border = x0 == 0 or y0 == 0 or x1 == width or y1 == height
    return rle.area(mask) / 4 if touches_border else rle.area(mask)


class Looks:
    def __init__(self, given: list[Reference], home: MatchedMasklet | None) -> None:
        """given: the user's own masks. home: the track, unless they are of another scene."""
        self.given = given
        self.home = home
        self.best = max(given, key=lambda reference: clarity(reference.mask))
        if home:
            frame = max(home.frames, key=lambda i: clarity(home.found[i]) * home.confidence[i])
            mask = home.found[frame]
            if mask and clarity(mask) > 4 * clarity(self.best.mask):  # the mark is a sliver
                self.best = Reference(home.footage, frame, mask)

    def same_instant(self, footage: MatchedFootage, frame: int) -> int | None:
        """The frame at home, if that camera was running."""
        if not self.home:
            return None
        own = self.home.footage.at(footage.times[frame])
        return own if own in self.home.found else None

    def reference(self, footage: MatchedFootage, frame: int) -> Reference:
        """What to ask with in this frame of another view.

        That is the same instant at home, if it shows the object clearly. A prompt from another
        scene may have a camera of the same name. Failing both, it is the clearest mask.
        """
        if not self.home:
            alike = [given for given in self.given if given.footage.name == footage.name]
            return max(alike, key=lambda given: clarity(given.mask), default=self.best)
        own = self.same_instant(footage, frame)
        if own is not None and self.home.confidence[own] > TRUSTED:
            mask = self.home.found[own]
            if mask and clarity(mask) > clarity(self.best.mask) / 2:
                return Reference(self.home.footage, own, mask)
        return self.best

    def weigh(self, candidate: Reference) -> float:
        """The log-odds that a mask in another view is of the object."""
        footage, frame, mask = candidate
        log_odds = footage.weigh(frame, mask, self.reference(footage, frame))
        return self.against_rivals(candidate, log_odds)

    def against_rivals(self, candidate: Reference, log_odds: float) -> float:
        """The matcher's log-odds, lowered if something else at home explains the mask better.

        A look-alike gives itself away in a picture that shows it too. The matcher has checked the
        reference's. This checks the present instant, where the object itself may be gone.
        """
        footage, frame, mask = candidate
        reference = self.reference(footage, frame)
        own = self.same_instant(footage, frame)
        if not self.home or own is None or own == reference.frame or log_odds < 0:
            return log_odds
        [other] = self.home.footage.search(own, [candidate], rough=True)
        if not other.mask or other.confidence < 0.5 or rle.iou(other.mask, self.home.found[own]):
            return log_odds
        rival = math.exp(footage.weigh(frame, mask, Reference(self.home.footage, own, other.mask)))
        return math.log((math.exp(log_odds) + OVERLOOKED * rival) / (1 + rival))
