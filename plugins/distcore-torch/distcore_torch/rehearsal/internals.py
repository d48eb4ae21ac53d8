"""Every use that a rehearsal makes of torch's private API. Written for torch 2.11 to 2.16.

Fake tensors, dispatch modes and the fake process group have no public names. The rest replaces what would otherwise
ask another rank, cost time for each rank of the world, or choose differently on a CPU than on CUDA.
"""
# mypy: disable-error-code="attr-defined, method-assign, assignment, no-untyped-call"

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import distcore

__all__ = ["FakeTensor", "TorchDispatchMode", "UnsupportedOperatorException", "active_fake_mode"]

T = TypeVar("T")
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
Operator = torch._ops.OpOverload


def _replace(owner: object, name: str, replacement: object) -> None:
    if not hasattr(owner, name):
        raise distcore.PluginError(
            f"this rehearsal needs {name}, which torch {torch.__version__} lacks; rehearse with torch 2.13 to 2.16"
        )
    setattr(owner, name, replacement)


def new_fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    # Its memo holds a weak reference to each result, and torch refuses to swap a parameter that has one.
    _replace(mode.fake_tensor_converter, "set_tensor_memo", lambda *_: None)
    return mode


def written_arguments(operator: Operator, arguments: Sequence[object]) -> list[object]:
    """The positional arguments that the operator changes in place."""
    declared = zip(operator._schema.arguments, arguments, strict=False)
    return [value for argument, value in declared if argument.alias_info is not None and argument.alias_info.is_write]


def is_in_place(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``to_local()``, it runs no operator."""
    return getattr(tensor, "_local_tensor", tensor)


def join_fake_group(rank: int, world_size: int) -> None:
    """A script that starts the default group itself finds it started."""

    def gather_copies(obj: object, object_gather_list: list[object] | None = None, *_: object, **__: object) -> None:
        """In torch 2.11 the fake group leaves the results of a gather uninitialised."""
        if object_gather_list is not None:
            object_gather_list[:] = [obj] * len(object_gather_list)

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    _replace(dist, "gather_object", gather_copies)
    _replace(dist, "init_process_group", lambda *_, **__: None)


def skip_ddp_reductions(counting: Callable[[], AbstractContextManager[None]]) -> None:
    """DDP reads each bucket back from its all-reduce's result, and the fake group returns none.

    It makes its buckets as it starts, which it does inside ``counting()``.
    """
    cls = torch.nn.parallel.DistributedDataParallel
    initialise = cls.__init__
    register = cls.register_comm_hook

    def keep(state: None, bucket: Any) -> torch.futures.Future[torch.Tensor]:
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def initialise_and_register(ddp: Any, *arguments: Any, **keywords: Any) -> None:
        with counting():
            initialise(ddp, *arguments, **keywords)
        register(ddp, None, keep)

    keep.__annotations__.clear()  # DDP checks them, and cannot read them as text
    cls.__init__ = initialise_and_register
    cls.register_comm_hook = lambda *_, **__: None


def on_first_use_of_cuda(callback: Callable[[], None]) -> None:
    """Call ``callback`` in place of CUDA's initialisation, which every use of a CUDA device begins with."""
    _replace(torch.cuda, "_lazy_init", callback)


def on_resize(callback: Callable[[torch.UntypedStorage], None]) -> None:
    """FSDP2 frees and refills its gathered parameters by resizing their storage, which is no operator."""
    resize = torch.UntypedStorage.resize_

    def resize_and_tell(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        resize(storage, size)
        callback(storage)
        return storage

    torch.UntypedStorage.resize_ = resize_and_tell


def prefer_foreach_optimizers(is_on_device: Callable[[], bool]) -> None:
    """On CUDA, optimizers update all parameters at once by default, with temporaries as large as all of them."""
    import importlib

    module = importlib.import_module("torch.optim.optimizer")
    module._foreach_supported_types.append(FakeTensor)
    _replace(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"] if is_on_device() else [])


@contextmanager
def outside_autocast() -> Iterator[None]:
    """For use in an autocast kernel. Unlike ``torch.autocast``, it leaves the cache of cast weights alone."""
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        yield


def math_attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
    result: torch.Tensor = torch.ops.aten._scaled_dot_product_attention_math(*arguments, **keywords)[0]
    return result


class _Chunks:
    """Only the chunks that are asked for. FSDP2 makes one for every rank, and uses two."""

    def __init__(self, tensor: torch.Tensor, count: int, dim: int) -> None:
        self._tensor = tensor
        self._size = -(-tensor.size(dim) // count)
        self._dim = dim

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index * self._size
        whole = self._tensor.size(self._dim)
        if start >= whole:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(self._size, whole - start))


def shard_in_constant_time() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    _replace(_fsdp_param, "_chunk_with_empty", _Chunks)


class NeighbouringStages:
    """Answers a pipeline stage's questions about the shapes that it will receive, from the stage before's rehearsal."""

    def __init__(self, received: bytes) -> None:
        self._received = pickle.loads(received) if received else []
        self._sent: list[object] = []

    @property
    def sent(self) -> bytes:
        return pickle.dumps(self._sent)

    def from_first_stage(self, compute: Callable[[], T], is_first: bool) -> T:
        """What the first stage computed at this point."""
        value: T = compute() if is_first else self._received.pop(0)
        self._sent.append(value)
        return value

    def install(self) -> None:
        from torch.distributed.pipelining import schedules
        from torch.distributed.pipelining import stage as module

        def infer_shapes(schedule: object, stages: Sequence[Any], *_: object, **__: object) -> None:
            """The stages would vote for this. From 2.14.1 on, torch refuses it on a fake group, which cannot answer."""
            for stage in stages:
                stage._inference_mode = module.InferenceMode.DYNAMIC

        def send(stage: Any, shapes: object, destination: int) -> None:
            if destination > stage.stage_index:
                self._sent.append(shapes)

        def receive(stage: Any, source: int) -> object:
            if source < stage.stage_index:
                return self._received.pop(0)
            return module._StageBackwardMeta(backward_metas=module._derive_grad_metas(stage._stage_meta.outputs))

        base = schedules._PipelineSchedule
        newer_name = "_initialize_pipeline_distributed_state"  # in torch 2.16
        _replace(base, newer_name if hasattr(base, newer_name) else "_warmup_p2p", infer_shapes)
        _replace(module.PipelineStage, "_send_meta", send)
        _replace(module.PipelineStage, "_recv_meta", receive)
