"""The top level is the papers, and imports run one way."""

import ast

import pytest
from conftest import ROOT

# Each imports only from itself and from the rows above.
LAYERS = [
    ["common"],
    ["formats"],
    ["pretrained", "render", "scoring"],
    ["model", "dit"],
    ["losses"],
    ["ttt", "flow"],
    ["data"],
    ["small"],
    ["training"],
    ["inference"],
    ["train", "evaluate", "curate", "predict"],
    ["scripts"],
]
LAYER = {name: i for i, row in enumerate(LAYERS) for name in row}
FOLDERS = [name for name in LAYER if (ROOT / name).is_dir()]
FILES = [*ROOT.glob("*.py"), *(path for name in FOLDERS for path in (ROOT / name).glob("*.py"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_the_top_level_is_ten_files_and_the_wheel_has_every_folder():
    assert {path.stem for path in ROOT.glob("*.py")} == LAYER.keys() - FOLDERS
    assert len(LAYER) - len(FOLDERS) == 10
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(FOLDERS)
    assert all(f'"crossview.{name}"' in (ROOT / "pyproject.toml").read_text() for name in FOLDERS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_run_one_way(path):
    own = path.relative_to(ROOT).parts[0].removesuffix(".py")
    for module in imports(path):
        top = module.partition(".")[0]
        assert top == own or LAYER.get(top, -1) < LAYER[own], module
        assert (own, top) not in [("formats", "torch"), ("ttt", "dit"), ("flow", "model")]
        assert (own, top) != ("inference", "training") or module == "training.checkpoint"
