"""Have Linux refuse every write outside some folders, also from native code and from other programs.

See https://docs.kernel.org/userspace-api/landlock.html. It needs no privilege.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# The system calls have the same numbers on every architecture.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
#: WRITE_FILE, and every right from REMOVE_DIR to REFER.
_WRITING_RIGHTS = 0b11_1111_1111_0010
_TRUNCATING_RIGHT = 1 << 14


def is_available() -> bool:
    """Version 1, from before Linux 5.19, cannot allow a file to move between two folders."""
    return _version() >= 2


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Restrict this thread for good, with the threads and processes that it goes on to start."""
    rights = _WRITING_RIGHTS | (_TRUNCATING_RIGHT if _version() >= 3 else 0)
    attributes = struct.pack("=Q", rights)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_RDONLY)
        _call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _version() -> int:
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_FOR_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def _call(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
