"""Lightning's ModelParallelStrategy: FSDP2 over the data-parallel ranks, around the script's tensor parallelism.

Lightning only builds the mesh. Nothing averages the gradient of a parameter that the script does not shard, and the
ranks would drift apart without an error, so whatever the script leaves is sharded here.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

import distcore
from distcore_lightning import internals
from distcore_lightning.strategies import gradients, sharding_checks
from distcore_lightning.strategies.fabric import FabricLoop
from distcore_lightning.strategies.placement import Distributed
from distcore_lightning.strategies.trainer import TrainerLoop
from distcore_lightning.strategies.training import Training, callable_modules, repeated_blocks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

ParallelizeFunction = Callable[[Any, DeviceMesh], nn.Module]
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")
#: torch leaves the wrappers for compiling and for recomputation out of the names in a checkpoint.
_WRAPPERS = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.")


def shard_remaining_parameters(model: nn.Module, mesh: DeviceMesh) -> None:
    """Shard each repeated block separately, so that only one block is gathered at a time, and then the rest."""
    data = mesh["data_parallel"]
    tensor = mesh["tensor_parallel"]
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


def _names_with_optimizer_state(checkpoint: Path) -> set[str]:
    """The parameters that have optimizer state in a sharded checkpoint."""
    if not (checkpoint / ".metadata").is_file():
        return set()
    keys = (FileSystemReader(checkpoint).read_metadata().planner_data or {}).values()
    return {key[2] for key in keys if len(key) > 3 and key[1] == "state"}


class Sharding(Training, Distributed):
    restores_state_by_name = True

    def on_connected(self) -> None:
        self._late = gradients.LateParameters()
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
        """Copy rank 0's weights to every rank, as DDP does, and shard the parameters that the script has not."""
        whole = [each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, DTensor)]
        shapes = self.owner.all_gather([(each.shape, each.is_meta) for each in whole])
        if all(each == shapes[0] for each in shapes):
            for tensor in whole:
                if not tensor.is_meta:
                    gradients.copy_from_main_rank(tensor, self.root_device)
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
        parameters = gradients.parameters_of(optimizers)
        late = [each for each in self._late.among(parameters) if not isinstance(each, DTensor)]
        self._usage.refuse_gathered_copies(late)
        self._late.average(late, self.owner, self.root_device)

    @contextmanager
    def checking_update(self, optimizer: Optimizer, step: int) -> Iterator[None]:
        with ExitStack() as self._until_updated, super().checking_update(optimizer, step):
            yield

    def prepare_update(self, parameters: list[nn.Parameter]) -> None:
        # A foreach optimizer otherwise refuses a list that mixes sharded and unsharded parameters.
        self._until_updated.enter_context(implicit_replication())
        self._checked_steps += 1
        if self.plan.parallel.model_parallel > 1 and self._checked_steps <= sharding_checks.FIRST_STEPS:
            sharding_checks.require_whole_gradients(parameters, self.device_mesh, self.owner, self.name_of)
        gradients.drop_unused_gradients(parameters, self._usage.take_unused(parameters), self.owner)

    def gradient_norm(self, parameters: list[nn.Parameter]) -> float:
        """The largest of the ranks' norms, which is enough to tell whether all are finite."""
        norm = super().gradient_norm(parameters)
        return self.owner.all_reduce(norm if math.isfinite(norm) else math.inf, "max")

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Load with exactly those parameters trainable that have optimizer state in the checkpoint.

        torch demands state for every trainable parameter, though an unused one has none. It also drops the state of a
        frozen parameter, which the script may be about to thaw.
        """
        path = arguments[0] if arguments else keywords["path"]  # Fabric passes it by keyword
        saved = _names_with_optimizer_state(Path(self.broadcast(path)))
        self.reshard()
        named = [(_WRAPPERS.sub("", name), each) for model in self.models() for name, each in model.named_parameters()]
        with ExitStack() as stack:
            for name, parameter in named if saved and saved <= {name for name, _ in named} else ():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(name in saved and parameter.is_floating_point())
            return super().load_checkpoint(*arguments, **keywords)


class TrainerSharding(Sharding, TrainerLoop):
    def lay_out(self, trainer: Trainer) -> None:
        model = self.lightning_module
        self.reshard()
        self.shard(model)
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
        self._late = gradients.LateParameters()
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
