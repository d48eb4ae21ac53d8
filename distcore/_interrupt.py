"""Keep an early Ctrl-C from printing a traceback while the ``distcore`` program is still importing itself.

The package is imported before any code of the program runs, so this has to be its first import. It does nothing in a
user's own script.
"""

import os
import sys
from types import TracebackType


def _hide_interrupts(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(kind, error, traceback)


def _is_the_distcore_program() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module that was named before the arguments
        return sys.orig_argv[-len(sys.argv) :][:1] == ["distcore"]
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "distcore"


def restore_excepthook() -> None:
    """For a fork of the program that goes on to run the user's script."""
    if sys.excepthook is _hide_interrupts:
        sys.excepthook = sys.__excepthook__


if _is_the_distcore_program() and sys.excepthook is sys.__excepthook__:
    sys.excepthook = _hide_interrupts
