"""The flags of train.py that would do nothing, given the rest of a run's settings."""

from common.errors import UserError
from common.flags import Overrides, spelling
from common.runs import Settings


def idle_settings(settings: Settings) -> dict[str, str]:
    """With the reason for each."""
    idle = {}

    def add(condition: object, names: list[str], why: str) -> None:
        if condition:
            idle.update(dict.fromkeys(names, why))

    stage = settings["stage"]
    add(stage != 2, ["probe"], "only stage 2 can skip stage 1")
    if settings["method"] == "ccmp":
        add(not settings["cycle_weight"], ["cycle_dice"], "there is no cycle loss")
        has_cells = settings["head"] == "conv" or settings["cue"]
        add(not has_cells, ["cells"], "the cosine head gives one logit a patch")
        of_masks = ["dice_weight", "cycle_weight", "cycle_dice"]
        add(stage == 3, of_masks, "stage 3 has no loss on masks")
        return idle
    add(not settings["align_weight"], ["gamma"], "there is no alignment loss")
    add(not settings["negative_weight"], ["margin"], "there is no negative")
    has_second_pass = settings["negative_weight"] or settings["cycle_weight"]
    add(not has_second_pass, ["second_pass"], "there is neither a negative nor a cycle")
    add(not settings["crop"], ["crop_tokens", "small_below"], "there is no crop")
    return idle


def refuse_idle_flags(typed: Overrides, settings: Settings, before: Settings | None) -> None:
    """before: the settings of the earlier stage that the flags picked out, which is a use too."""
    idle = idle_settings(settings)
    if before:
        idle = {name: why for name, why in idle.items() if name in idle_settings(before)}
    if "checkpoint" in typed:
        idle["probe"] = "--checkpoint gives the starting weights"
    if settings.get("base") == "none" and typed.get("row") == "V":
        idle["row"] = "the small DiT of row IV is trained from nothing already"
    if settings.get("base") == "none" or (settings["checkpoint"] and not before):
        idle["prompt"] = "only a fresh Wan2.1 reads it"
    for name, why in idle.items():
        if name in typed:
            flag = spelling(f"no_{name}" if typed[name] is False else name)
            raise UserError(f"{flag} would do nothing, as {why}; leave it out")
