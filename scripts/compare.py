"""How much better one evaluation is than another, query by query, with the standard error.

crossview compare RUN_A RUN_B
"""

from pathlib import Path

from common.errors import run_script
from common.flags import Parser
from scoring.paired import Difference, compare

DIRECTIONS = ("ego-exo", "exo-ego", "ego-ego", "exo-exo")


def table(differences: dict[str, Difference]) -> str:
    titles = ["A", "B", "B - A", "error", "queries", "scenes"]
    lines = [" " * 14 + "".join(title.rjust(9) for title in titles)]
    for measure, d in differences.items():
        error = "-" if d.error is None else f"{d.error:.4f}"
        means = f"{d.a:9.4f}{d.b:9.4f}{d.change:+9.4f}"
        lines.append(f"{measure:14}{means}{error:>9}{d.queries:9}{d.scenes:9}")
    lines.append("The standard error is over scenes. It does not cover the luck of training.")
    if min(d.scenes for d in differences.values()) < 10:
        lines.append("With fewer than ten scenes the error is itself uncertain.")
    return "\n".join(lines)


def main() -> None:
    parser = Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("a", type=Path, metavar="RUN_A", help="the --out of an evaluation")
    parser.add_argument("b", type=Path, metavar="RUN_B", help="that of another, on the same data")
    parser.add_argument("--direction", choices=DIRECTIONS, help="only these queries")
    flags = parser.parse_args()
    differences = compare(flags.a.expanduser(), flags.b.expanduser(), flags.direction)
    print(f"A: {flags.a}\nB: {flags.b}\n{table(differences)}")


if __name__ == "__main__":
    run_script(main)
