"""What a command does before it imports torch. Nothing that is imported as a library calls it."""

import atexit
import gc


def relax_gc() -> None:
    """torch and transformers make many objects that never die. Searching them all for garbage,
    again and again while they load and once more at exit, is a fifth of a short run."""
    gc.set_threshold(700, 10, 500)
    atexit.register(gc.freeze)
