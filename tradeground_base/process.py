"""Interpreter settings for tradeground's own commands. Importing tradeground as a library does not apply them."""

import atexit
import gc
import sys


def raise_gc_threshold() -> None:
    """Make full garbage collections rare, and skip the one at exit. Young generations are collected as usual.

    Imports create most of a command's objects, and scanning them repeatedly takes a quarter of a short command's time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton's bindings print a report of leaks for every object that is not collected at exit.
    if "triton" not in sys.modules:
        gc.freeze()
