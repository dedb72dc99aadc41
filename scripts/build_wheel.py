"""The step of building a wheel that turns `from model import` into `from crossview.model import`.

In a checkout, files import each other by plain names, so that a fork runs its own copy. Installed,
those names would collide with a user's own model.py or data.py. pyproject.toml names this step.
"""

import re
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

PACKAGE = "crossview"


def prefixed(source: str, names: set[str]) -> str:
    """names: our own top-level modules and packages."""
    ours = "|".join(sorted(names))
    from_import = rf"(?m)^( *from) ((?:{ours})(?:\.\w+)* import )"  # from formats.rle import RLE
    plain_import = rf"(?m)^( *)(import (?:{ours})(?: as \w+)?)$"  # import dit
    source = re.sub(from_import, rf"\1 {PACKAGE}.\2", source)
    return re.sub(plain_import, rf"\1from {PACKAGE} \2", source)


class PrefixImports(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        built = Path(self.build_lib, PACKAGE)
        shutil.rmtree(built, ignore_errors=True)  # an earlier build may have had other files
        super().run()
        names = {path.stem for path in built.iterdir()}
        for path in built.rglob("*.py"):
            path.write_text(prefixed(path.read_text("utf-8"), names), "utf-8")
        # With this file, a clone named crossview in the user's folder cannot take our place.
        (built / "__init__.py").write_text('"""See crossview.predict.load."""\n')
