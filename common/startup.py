"""What a command does before it imports torch. Nothing that is imported as a library calls it."""

import atexit
import gc
import os
import signal


def before_imports() -> None:
    # torch and transformers make many objects that never die. Searching them all for garbage,
    # again and again while they load and once more at exit, is a fifth of a short run.
    gc.set_threshold(700, 10, 500)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors, in large pages
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, leave_at_once)


def leave_at_once(*_: object) -> None:
    """A library that is half loaded would turn KeyboardInterrupt into a traceback or a crash."""
    os.write(2, b"interrupted\n")
    os._exit(130)


def after_imports() -> None:
    """From here on there may be files to tidy, so Ctrl-C raises KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is leave_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)
