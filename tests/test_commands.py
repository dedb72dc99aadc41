import pytest
from conftest import ROOT, launch

SCRIPTS = [path.stem for path in ROOT.glob("[a-z]*.py") if "run_script(main)" in path.read_text()]


@pytest.mark.parametrize("script", sorted(SCRIPTS))
@pytest.mark.parametrize("flag, status", [("--help", 0), ("--mistyped", 1)])
def test_help_and_typos_are_answered_without_loading_torch(script, flag, status):
    done = launch(script, flag, PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == status and "argparse" in done.stderr and "torch" not in done.stderr
    assert f'"{script}"' in (ROOT / "__main__.py").read_text()
