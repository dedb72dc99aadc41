from pathlib import Path

import huggingface_hub as hub

from pretrained.weights import REVISIONS, fetch

NAME = "facebook/dinov2-small"


def test_a_later_upload_does_not_replace_the_pinned_weights(monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", "hub")
    model = Path("hub/models--facebook--dinov2-small")
    later = "1" * 40

    def download(name, file, revision=None):
        path = model / "snapshots" / (revision or later) / file
        path.parent.mkdir(parents=True)
        path.write_text(revision or later)
        return path

    download(NAME, "config.json")
    (model / "refs").mkdir()
    (model / "refs/main").write_text(later)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    for _ in ("downloaded", "from the cache"):
        assert fetch(NAME, "config.json").read_text() == REVISIONS[NAME]
