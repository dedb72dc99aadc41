from pathlib import Path

from common.files import write_json
from training.inputs import dataset_fingerprint


def test_a_changed_mask_is_noticed_in_any_letter_case():
    write_json(Path("set/a/Views/ego.png"), 0)
    write_json(Path("set/a/MASKS/ego.png"), 0)
    before = dataset_fingerprint(Path("set"))
    write_json(Path("set/a/MASKS/ego.png"), 1)
    assert dataset_fingerprint(Path("set")) != before
