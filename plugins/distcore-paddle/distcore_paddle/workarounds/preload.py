"""The state that Paddle sets when it is imported, which ``distcore run --preload`` must reset in each rank."""

from __future__ import annotations

import ctypes
import os

import paddle

import distcore
from distcore_paddle.workarounds import replace


def refusals() -> list[distcore.Finding]:
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu() or paddle.device.get_all_custom_device_type():
        message = "this build of Paddle opens its devices when it is imported, and a fork cannot use them"
    elif paddle.distributed.is_initialized():
        message = "a preloaded module has joined Paddle's process group, which a fork cannot share"
    else:
        return []
    return [distcore.Finding.error("unsafe-preload", "", message, "preload no module that imports paddle")]


def reset_after_fork() -> None:
    generator = paddle.base.core.default_cpu_generator()
    # Paddle's own seed has 53 random bits. A small one was chosen by a preloaded module, as it would be in each rank.
    if generator.initial_seed() >= 2**32:
        generator.manual_seed(int.from_bytes(os.urandom(8), "big") >> 11)
    # get_rank() keeps its first reading of the variables.
    replace(paddle.distributed.parallel, "_global_parallel_env", None)
    if hasattr(paddle.base.core, "DistFleetWrapper"):
        _skip_inherited_destructors()


def _skip_inherited_destructors() -> None:
    """End this process, once Python has finalised, before the C++ destructors that the import registered.

    A build with servers starts brpc's sampler thread as it is imported. A lock that the thread holds at the moment of
    the fork stays locked here, and its owner's destructor would wait on it for ever.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's handlers get the exit code, and run last in, first out
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)
