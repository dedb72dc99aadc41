"""Bad input ends a command with one line and no traceback."""

import io
import re
import sys
from collections.abc import Callable

from common.startup import after_imports


class UserError(Exception):
    """Something that the user can put right. The message names the cause and what to do."""


class Unreadable(UserError):
    """One damaged frame or mask of a benchmark. A run of days reports it and goes on."""


class CannotWrite(OSError):
    """A full or read-only disk. It is no UserError, which a reader would blame on its input."""


def run_script(main: Callable[[], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be any bytes
    try:
        after_imports()
        main()
    except (UserError, OSError) as error:
        # A DataLoader worker hands its error over with its own traceback in front.
        message = re.split(rf"\n{re.escape(__name__)}\.\w+: ", str(error))[-1]
        sys.exit(f"error: {message.strip()}")
    except MemoryError:
        sys.exit("error: out of memory; close other programs, or give smaller inputs")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
