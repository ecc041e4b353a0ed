"""Changes how Linux schedules the calling thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def not_preempting() -> Iterator[None]:
    """In the `with` body, the thread does not take a core from another when it wakes.

    That is Linux's SCHED_BATCH; see sched(7). A policy that the user has chosen is left alone.
    """
    is_changed = False
    with suppress(OSError):  # A sandbox may forbid it.
        if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
