"""Tell what a dead process has left behind from what a live one is still writing, where there are no locks."""

from __future__ import annotations

import os
import socket
import time
import zlib

from distcore.training.checkpoint.storage import Location

#: What ``signature`` returns.
SIGNATURE = r"[0-9a-f]{8}-[0-9]{1,9}"
#: By default the ranks wait this long for one another, so no save that is older can still succeed.
_LONGEST_SAVE_SECONDS = 30 * 60


def signature() -> str:
    """This process, in a form that fits in a file's name."""
    return f"{_host()}-{os.getpid()}"


def _host() -> str:
    # Containers may share a host's name, and each numbers its processes by itself.
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


def is_abandoned(marker: Location, signed: str | None) -> bool:
    """Whether the process that wrote ``marker`` has ended. For one on another host, only the marker's age tells."""
    host, _, pid = (signed or "").partition("-")
    try:
        if host == _host():
            os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # it is another user's
    try:
        return time.time() - marker.modified() > _LONGEST_SAVE_SECONDS
    except (FileNotFoundError, NotImplementedError):
        return False
