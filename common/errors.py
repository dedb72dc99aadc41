"""Bad input ends a command with one line and no traceback."""

import re
import sys
from collections.abc import Callable


class UserError(Exception):
    """Something that the user can put right. The message names the cause and what to do."""


class Unreadable(UserError):
    """One damaged frame or mask of a benchmark. A run of days reports it and goes on."""


def run_script(main: Callable[[], object]) -> None:
    try:
        main()
    except (UserError, OSError) as error:
        # A DataLoader worker hands its error over with its own traceback in front.
        message = re.split(rf"\n{re.escape(__name__)}\.\w+: ", str(error))[-1]
        sys.exit(f"error: {message.strip()}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
