"""Collective training: data, sharding, pipeline, tensor and context parallelism on dynamic graphs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.distributed import fleet

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import TRAINERS, endpoints
from distcore_paddle.processes import Endpoint, collective_variables
from distcore_paddle.settings import passes_per_step
from distcore_paddle.workarounds import hybrid, sparse

T = TypeVar("T")
_BACKENDS = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl", "npu": "xccl"}


def join(environment: distcore.ClusterEnvironment, native: Any, device: str, seconds: float) -> None:
    kind, _, index = device.partition(":")
    paddle.set_device(device)
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", _BACKENDS[kind])
    if index:
        os.environ[f"FLAGS_selected_{kind}s"] = index
    if environment.world_size == 1:
        for stale in (TRAINERS, "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"):
            os.environ.pop(stale, None)
    else:
        own_address = _meet(environment, seconds)
        hybrid.separate_gloo_stores(own_address, seconds)
    hybrid.init(native, is_on_cpu=kind == "cpu")


_meeting: tuple[Endpoint, list[Endpoint]] | None = None


def _meet(environment: distcore.ClusterEnvironment, seconds: float) -> str:
    """Export Paddle's variables, and give our address. A process group lasts for good, so the ranks meet only once."""
    global _meeting
    rank = environment.global_rank or 0
    if not environment.main_address or not environment.main_port:
        raise distcore.LaunchError(f"{environment.name} does not say where rank 0 is; set MASTER_ADDR and MASTER_PORT")
    route = distcore.route_to(environment.main_address)
    if interface := environment.network_interface or route.interface:
        # Left alone, gloo advertises the address of the host's own name, which may be 127.0.1.1.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not paddle.distributed.is_initialized():
        store = (route.peer, _store_port(environment.main_port))
        given = endpoints(os.environ, "PADDLE_CURRENT_ENDPOINT") if environment.name in ("paddle", "distcore") else []
        own = given[0] if given else (route.address, distcore.free_port())
        _meeting = store, rendezvous.meet(store, rank, environment.world_size, own, seconds)
        if rank:  # Paddle would try again only every three seconds
            rendezvous.connect(store, "rank 0", seconds).close()
    if _meeting:
        os.environ.update(collective_variables(rank, _meeting[1], _meeting[0]))
    return route.address


def _store_port(main_port: int) -> int:
    """torchrun's agent keeps its own store on the main port. The next ports up are often other jobs' choice."""
    return 15000 + main_port % 14000 if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else main_port


def all_gather(value: T) -> list[T]:
    if paddle.distributed.get_backend().lower() == "gloo":
        hybrid.wait_for_slow_ranks()
    values: list[T] = []
    paddle.distributed.all_gather_object(values, value)
    return values


def leave(is_failing: bool) -> None:
    if is_failing:
        hybrid.stop_waits_for_us()
    else:
        all_gather(None)  # rank 0 hosts the store, and must not leave while another rank still reads it


def make_scaler() -> Any:
    scaler = paddle.amp.GradScaler()
    return fleet.distributed_scaler(scaler) if paddle.distributed.get_world_size() > 1 else scaler


def prepare(plan: distcore.Plan, model: Any, optimizer: Any, scaler: Any) -> tuple[Any, Any]:
    if plan.parallel.pipeline_stage > 1 and hybrid.pipelines_of(model) != plan.layout.groups("pipeline"):
        message = (
            f"a pipeline needs a PipelineLayer that is cut for this job's ranks, and this {type(model).__name__} is not"
        )
        hint = (
            "build it as PipelineLayer(layers, topology=fleet.get_hybrid_communicate_group().topology(), loss_fn=...)"
        )
        raise distcore.ConfigError(
            distcore.Finding.error("unsupported-model", "parallel.pipeline_stage", message, hint)
        )
    model.clear_gradients(set_to_zero=False)  # what a trial pass has left would go into the first step
    if paddle.get_device() == "cpu":
        sparse.densify_gradients(optimizer)
    if plan.gradient_clipping is not None:
        hybrid.set_clipping(optimizer, plan.gradient_clipping)
    if plan.precision == "bf16":
        model, optimizer = paddle.amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_weight=True)
    if plan.precision != "fp32":
        level, dtype = ("O2", "bfloat16") if plan.precision == "bf16" else ("O1", "float16")
        model.forward = _autocast(model.forward, level, dtype)
    if plan.parallel.zero_stage > 1 and plan.layout.size("shard") > 1:
        groups = fleet.get_hybrid_communicate_group()
        model, optimizer, _ = paddle.distributed.sharding.group_sharded_parallel(
            model,
            optimizer,
            level="os_g" if plan.parallel.zero_stage == 2 else "p_g_os",
            scaler=scaler,
            group=groups.get_sharding_parallel_group(),
            dp_group=groups.get_data_parallel_group() if plan.layout.size("replicate") > 1 else None,
            offload=plan.parallel.offload == "cpu",
        )
        return model, optimizer
    if plan.world_size == 1:  # where fleet 3.3 takes nothing but a PipelineLayer, and earlier ones wrap nothing
        return model, optimizer
    if plan.parallel.pipeline_stage == 1 and isinstance(model, fleet.meta_parallel.PipelineLayer):
        model = paddle.nn.Sequential(model)  # or fleet would not average its gradients
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def _autocast(forward: Callable[..., Any], level: str, dtype: str) -> Callable[..., Any]:
    def cast(*arguments: Any, **keywords: Any) -> Any:
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            return forward(*arguments, **keywords)

    return cast


def train_step(
    plan: distcore.Plan, model: Any, optimizer: Any, inputs: Any, labels: Any, loss_fn: Any, scaler: Any
) -> float:
    passes = passes_per_step(plan)
    parts = [_split(each, passes) for each in (inputs if isinstance(inputs, tuple) else (inputs,))]
    wanted = [_split(each, passes) for each in (labels if isinstance(labels, tuple) else (labels,))]
    if plan.parallel.pipeline_stage > 1:  # given whole tensors, Paddle fails to split labels of one dimension
        data = [tuple(lists) if len(lists) > 1 else lists[0] for lists in (parts, wanted)]
        return float(model.train_batch(data, optimizer, scaler=scaler).item())
    total = paddle.zeros([])
    for number in range(passes):
        is_quiet = number < passes - 1 and isinstance(model, paddle.DataParallel)
        with model.no_sync() if is_quiet else contextlib.nullcontext():
            outputs, truth = model(*(part[number] for part in parts)), tuple(each[number] for each in wanted)
            loss = loss_fn(outputs, truth if isinstance(labels, tuple) else truth[0]) / passes
            (scaler.scale(loss) if scaler else loss).backward()
        total += loss.detach().astype("float32")
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.clear_grad()
    return float(total.item())


def _split(tensor: Any, passes: int) -> list[Any]:
    if len(tensor) % passes or not len(tensor):
        raise ValueError(f"{len(tensor)} samples do not split into {passes} equal micro-batches")
    return list(paddle.split(tensor, passes))
