"""Bad input ends a script with one line and no traceback."""

import re
import sys
from collections.abc import Callable


class Refusal(Exception):
    """Something that the user can put right. The message names the cause and what to do."""


class Unreadable(Refusal):
    """One damaged frame or mask of a benchmark. A run of days reports it and goes on."""


def run_script(main: Callable[[], object]) -> None:
    try:
        main()
    except (Refusal, OSError) as error:
        # A DataLoader worker hands its error over with its own traceback in front.
        sys.exit("error: " + re.split(r"\nerrors\.\w+: ", str(error))[-1].strip())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
