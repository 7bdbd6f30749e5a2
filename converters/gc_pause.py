"""Keep Python's garbage collector out of planning."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 200_000


@contextmanager
def gc_paused() -> Iterator[None]:
    """Switch the garbage collector off during the block.

    Planning makes millions of objects and no garbage, so collecting would double its time.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                # This moves the new objects to the oldest generation, without looking at them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
