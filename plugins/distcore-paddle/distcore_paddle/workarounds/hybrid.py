"""What collective training needs and fleet has no public way to do. Written for Paddle 3.0 to 3.3."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import time
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.workarounds import replace

_ARRIVALS = "distcore/arrivals"
_gatherings = itertools.count(1)


def init(native: Any, is_on_cpu: bool) -> None:
    strategy = copy.deepcopy(native)
    if is_on_cpu:
        # PipelineLayer reads a device's number, which a CPU build never sets, and gloo has only plain send and recv.
        paddle.distributed.ParallelEnv._device_id = 0
        strategy.hybrid_configs = {"pp_configs": {"use_batch_p2p_comm": False}}
        strategy.pipeline_configs = {"enable_partial_send_recv": False}
    # Otherwise fleet keeps the groups of an earlier init(), whatever degrees it is given now.
    replace(topology, "_HYBRID_PARALLEL_GROUP", None)
    fleet.init(is_collective=True, strategy=strategy)


def separate_gloo_stores(address: str, seconds: float) -> None:
    """Give each gloo subgroup a store of its own, on its first rank.

    Paddle has them all write their addresses under the keys "0", "1" and so on of one store. A rank that is ahead
    then reads an earlier group's address, and its connection is refused.
    """
    collective = paddle.distributed.collective
    create = inspect.unwrap(collective._new_process_group_impl)

    @functools.wraps(create)
    def create_apart(backend: str, store: Any, rank: int, size: int, name: str, *rest: Any, **options: Any) -> Any:
        if backend == "gloo":
            key = f"distcore/{name}"
            if rank == 0:
                store.set(key, f"{address}:{distcore.free_port()}")
            host, _, port = store.get(key).decode().rpartition(":")
            if rank:  # Paddle would try again only every three seconds
                rendezvous.connect((host, int(port)), f"the first rank of {name}", seconds).close()
            store = paddle.base.core.TCPStore(host, int(port), rank == 0, size, max(round(seconds), 1))
        return create(backend, store, rank, size, name, *rest, **options)

    replace(collective, "_new_process_group_impl", create_apart)


def wait_for_slow_ranks() -> None:
    """Wait at the store, for PADDLE_PG_TIMEOUT. Paddle's gloo gives up after 30 seconds, whatever that is set to."""
    store, seconds = (
        paddle.base.core.create_or_get_global_tcp_store(),
        paddle.distributed.ParallelEnv().pg_timeout / 1000,
    )
    wanted, started = next(_gatherings) * paddle.distributed.get_world_size(), time.monotonic()
    arrivals = store.add(_ARRIVALS, 1)
    while arrivals < wanted:
        if (waited := time.monotonic() - started) > seconds:
            message = f"{wanted - arrivals} rank(s) did not reach this collective within {seconds:g} s"
            raise distcore.LaunchError(f"{message}; see their output, or raise PADDLE_PG_TIMEOUT (milliseconds)")
        time.sleep(min(waited / 10, 0.1))
        arrivals = store.add(_ARRIVALS, 0)


def stop_waits_for_us() -> None:
    """Send the others on to gloo, which sees that a failed rank has gone."""
    with contextlib.suppress(RuntimeError, ValueError, OSError):  # rank 0, and its store, may have gone first
        paddle.base.core.create_or_get_global_tcp_store().add(_ARRIVALS, 2**40)


def pipelines_of(model: Any) -> list[list[int]] | None:
    """The ranks that the model takes for each pipeline. Given only num_stages, it guesses, and forgets sharding."""
    is_pipeline = isinstance(model, fleet.meta_parallel.PipelineLayer)
    return sorted(model._topo.get_comm_list("pipe")) if is_pipeline else None


def set_clipping(optimizer: Any, norm: float) -> None:
    """An optimizer takes its clipping only when it is made."""
    groups = [group for group in optimizer._param_groups or () if isinstance(group, dict)]
    for own in (optimizer._grad_clip, *(group.get("grad_clip") for group in groups)):
        if own is not None and not (isinstance(own, paddle.nn.ClipGradByGlobalNorm) and own.clip_norm == norm):
            message = f"gradient_clipping is {norm}, but the optimizer has a grad_clip of its own"
            finding = distcore.Finding.error("conflicting-keys", "gradient_clipping", message, "remove one of them")
            raise distcore.ConfigError(finding)
    clip = paddle.nn.ClipGradByGlobalNorm(norm)
    if len(groups) > 1:
        message = "Paddle clips each group of parameters by itself, so there is no global norm"
        hint = "give the optimizer one list of parameters, or remove gradient_clipping and give it a grad_clip"
        raise distcore.ConfigError(distcore.Finding.error("unsupported-model", "gradient_clipping", message, hint))
    replace(optimizer, "_grad_clip", clip)
    for group in groups:
        group["grad_clip"] = clip
