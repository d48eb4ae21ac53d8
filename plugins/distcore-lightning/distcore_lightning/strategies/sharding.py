"""Lightning's ModelParallelStrategy: FSDP2 over the data-parallel ranks, around the script's tensor parallelism.

Lightning only builds the mesh. Nothing averages the gradient of a parameter that the script does not shard, and the
ranks would drift apart without an error, so whatever the script leaves is sharded here.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

import distcore
from distcore_lightning import internals
from distcore_lightning.strategies import sharding_checks
from distcore_lightning.strategies.averaging import LateParameters, copy_from_main_rank
from distcore_lightning.strategies.fabric import FabricLoop
from distcore_lightning.strategies.placement import Distributed
from distcore_lightning.strategies.trainer import TrainerLoop
from distcore_lightning.strategies.training import Training, callable_modules, parameters_of, repeated_blocks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

ParallelizeFunction = Callable[[Any, DeviceMesh], nn.Module]
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def shard_remaining_parameters(model: nn.Module, mesh: DeviceMesh) -> None:
    """Shard each repeated block of ``model`` by itself, so that one at a time is gathered, and then the rest."""
    data, tensor = mesh["data_parallel"], mesh["tensor_parallel"]
    if tensor.size() > 1 and not any(map(sharding_checks.is_tensor_parallel, model.parameters())):
        message = f"it is {tensor.size()}, but no layer is split over the mesh's 'tensor_parallel' axis"
        hint = "call parallelize_module() in configure_model(), or under Fabric in fabric_kwargs(parallelize_fn=...)"
        raise distcore.ConfigError(distcore.Finding.error("nothing-split", "parallel.model_parallel", message, hint))
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    sharded = {parameter for unit in units for parameter in unit.parameters()}
    if (data.size() == 1 and tensor.size() > 1) or sharded.issuperset(model.parameters()):
        return
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def can_shard(block: nn.Module) -> bool:
        return all(uses[parameter] == 1 and parameter not in sharded for parameter in block.parameters())

    blocks = repeated_blocks(model, can_shard, excluding=units)
    if not getattr(model, "automatic_optimization", True):
        _shard_for_manual_optimization(model, blocks or filter(can_shard, callable_modules(model.children())), data)
        return
    for block in blocks:
        fully_shard(block, mesh=data)
    fully_shard(model, mesh=data)
    for name in _STEP_METHODS:  # a step uses the parameters without going through forward()
        if hasattr(model, name):
            register_fsdp_forward_method(model, name)


def _shard_for_manual_optimization(model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """The model itself cannot be a unit, since its ``training_step`` runs backward passes and updates inside it.

    Parameters outside the blocks therefore stay whole, and their gradients are averaged after each backward pass.
    """
    for block in blocks:
        if list(block.parameters()):
            fully_shard(block, mesh=mesh, reshard_after_forward=True)
    for module in model.modules():
        split = [each for each in module.parameters(recurse=False) if isinstance(each, DTensor)]
        if any("data_parallel" not in (each.device_mesh.mesh_dim_names or ()) for each in split):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)


def clip_by_norm(
    optimizer: Optimizer, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """torch's ``clip_grad_norm_`` fails on gradients from different meshes, as split and unsplit layers have."""
    by_mesh = defaultdict(list)
    for parameter in parameters_of([optimizer]):
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append((parameter, parameter.grad))
    norms = [
        torch.nn.utils.get_total_norm([gradient for _, gradient in pairs], norm_type, error_if_nonfinite)
        for pairs in by_mesh.values()
    ]
    whole_norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total: torch.Tensor = torch.nn.utils.get_total_norm(whole_norms, norm_type)
    for pairs in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_([parameter for parameter, _ in pairs], max_norm, total)
    return total


class Sharding(Training, Distributed):
    restores_state_by_name = True

    def on_connected(self) -> None:
        self._late = LateParameters()
        self._usage = sharding_checks.UnitUsage(self.owner)
        self._checked_steps = 0
        super().on_connected()

    def setup_environment(self) -> None:
        self.join_job()
        self.set_mesh_shape(self.data_ranks, self.plan.parallel.model_parallel)
        super().setup_environment()
        for group in self.device_mesh.get_all_groups():  # a mesh gives its groups torch's default timeout
            internals.set_group_timeout(group, self.owner.group_timeout)

    def shard(self, model: nn.Module) -> None:
        """Give every rank rank 0's weights, as DDP does, and shard what the script has not."""
        whole = [each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, DTensor)]
        outlines = self.owner.all_gather([(each.shape, each.is_meta) for each in whole])
        if all(outline == outlines[0] for outline in outlines):
            for tensor in whole:
                if not tensor.is_meta:
                    copy_from_main_rank(tensor, self.root_device)
        shard_remaining_parameters(model, self.device_mesh)

    def watch(self, model: nn.Module) -> None:
        is_alone = self.data_ranks == 1
        self._late.exclude(model, [each for each in model.parameters() if is_alone or isinstance(each, DTensor)])
        self._usage.watch(model)

    def reshard(self) -> None:
        """A forward pass without a backward pass leaves gathered copies in the place of some parameters."""
        for model in self.models():
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        self._usage.before_backward()
        return super().backward(*arguments, **keywords)

    def finish_backward(self, optimizers: Iterable[Optimizer]) -> None:
        late = [each for each in self._late.among(parameters_of(optimizers)) if not isinstance(each, DTensor)]
        self._usage.refuse_gathered_copies(late)
        self._late.average(late, self.owner, self.root_device)

    @contextmanager
    def checking_update(self, optimizer: Optimizer, step: int) -> Iterator[None]:
        with ExitStack() as self._until_updated, super().checking_update(optimizer, step):
            yield

    def check_gradients(self, parameters: list[nn.Parameter]) -> float:
        # A foreach optimizer is about to meet sharded and whole parameters in one list.
        self._until_updated.enter_context(implicit_replication())
        self._checked_steps += 1
        if self.plan.parallel.model_parallel > 1 and self._checked_steps <= sharding_checks.FIRST_STEPS:
            sharding_checks.require_whole_gradients(parameters, self.device_mesh, self.owner, self.name_of)
        results = self.owner.all_gather((super().check_gradients(parameters), self._usage.take_unused(parameters)))
        # Momentum and weight decay move a parameter whose gradient is zero, but not one that has none.
        for index in set.intersection(*(unused for _, unused in results)):
            parameters[index].grad = None
        return math.hypot(*(norm for norm, _ in results))


class TrainerSharding(Sharding, TrainerLoop):
    def lay_out(self, trainer: Trainer) -> None:
        model = self.lightning_module
        self.reshard()
        self.shard(model)
        self.precision_plugin.clip_grad_by_norm = clip_by_norm
        # Lightning refuses a module without this hook, since it assumes that nothing has sharded it.
        model.configure_model = internals.do_nothing
        try:
            super().lay_out(trainer)
        finally:
            del model.configure_model
        if self.is_fitting:
            self.watch(model)

    def on_validation_end(self) -> None:
        self.reshard()  # the script may now thaw or edit parameters

    on_test_end = on_predict_end = on_validation_end

    def teardown(self) -> None:
        self._usage.remove_hooks()
        self._late = LateParameters()
        super().teardown()


def unchanged(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return model


class FabricSharding(Sharding, FabricLoop):
    def __init__(self, parallelize_fn: ParallelizeFunction | None, **keywords: Any) -> None:
        super().__init__(parallelize_fn=self._parallelize, **keywords)
        self._script_parallelize_fn = parallelize_fn or unchanged

    def _parallelize(self, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        model = self._script_parallelize_fn(model, mesh)
        if isinstance(model, nn.Module):  # otherwise Fabric explains the mistake
            self.shard(model)
        return model

    def setup_module(self, module: nn.Module) -> nn.Module:
        sharded = super().setup_module(module)
        self.watch(sharded)
        return sharded

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *others: Any
    ) -> tuple[Any, ...]:
        """Sharding replaces the parameters, and an optimizer that kept the old ones would train nothing."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        result: tuple[Any, ...] = super().setup_module_and_optimizers(module, optimizers, *others)
        sharded = dict(result[0].named_parameters(remove_duplicate=False))
        for optimizer in optimizers:
            if optimizer.state or any(name not in sharded for name in names.values()):
                raise distcore.DistcoreError(
                    "this optimizer cannot be moved to the sharded parameters; make it after fabric.setup_module()"
                )
            for group in optimizer.param_groups:
                group["params"] = [sharded[names[each]] if each in names else each for each in group["params"]]
        return result

    def group_members(self, optimizer: Optimizer) -> list[list[str]]:
        self.reshard()
        return super().group_members(optimizer)

    def clip_by_norm(self, module: nn.Module, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return clip_by_norm(optimizer, *arguments, **keywords)
