"""Keep the file system's password out of a printed ``DistributedStrategy``. Paddle 3.0 to 3.3."""

from __future__ import annotations

import copy
import functools

from paddle.distributed.fleet import DistributedStrategy

from distcore_paddle.workarounds import original, replace


def hide_when_printed() -> None:
    """Mask the password in ``repr`` and ``str``.

    The class itself is patched, so that this also holds for the copies that fleet makes.
    """
    describe = original(DistributedStrategy, "__repr__")

    @functools.wraps(describe)
    def describe_without_password(strategy: DistributedStrategy) -> str:
        masked = copy.deepcopy(strategy)
        if masked.strategy.fs_client_param.passwd:
            masked.strategy.fs_client_param.passwd = "********"
        return str(describe(masked))

    replace(DistributedStrategy, "__repr__", describe_without_password)
