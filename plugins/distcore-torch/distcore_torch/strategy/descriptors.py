"""Keep gloo within the limit on open files. By default, each of its groups holds a socket to every other rank."""

from __future__ import annotations

import resource

#: The host's group, a background save's, and on a CPU those of the layout.
_GROUPS = 4
_OTHER_FILES = 1024
#: With this variable, gloo connects two ranks only when they first talk.
LAZY_CONNECTIONS = "TORCH_GLOO_LAZY_INIT"
#: From this many ranks on, making every connection is slow, and nearly all of them would stay idle.
LAZY_FROM_RANKS = 128


def raise_limit(world_size: int) -> None:
    """Raise the soft limit, which is often 1,024, as far as a full mesh needs and the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _GROUPS * world_size + _OTHER_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
