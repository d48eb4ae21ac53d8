"""Split the model between the ranks, starting from rank 0's weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import NoReturn

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

import distcore
from distcore_paddle.collective import group
from distcore_paddle.collective.workarounds import pipeline
from distcore_paddle.collective.workarounds.tensors import has_values
from distcore_paddle.options import PaddlePlan

_TOPOLOGY = "PipelineLayer(layers, topology=fleet.get_hybrid_communicate_group().topology())"
_STATISTICS = ("_mean", "_variance")


def tensors_of(model: nn.Layer) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def running_statistics(model: nn.Layer) -> list[Tensor]:
    """The tensors that a forward pass changes. Paddle's batch normalisation keeps its statistics as parameters."""
    parameters = [tensor for name, tensor in model.named_parameters() if name.rpartition(".")[2] in _STATISTICS]
    saved = {id(tensor) for tensor in model.state_dict().values()}
    return [*parameters, *(buffer for buffer in model.buffers() if id(buffer) in saved)]


def require_pipeline_layer(model: nn.Layer, plan: PaddlePlan) -> None:
    if pipeline.pipelines_of(model) != plan.layout.groups("pipeline"):
        kind = type(model).__name__
        message = f"a pipeline needs a PipelineLayer that is split over this job's ranks, and this {kind} is not"
        _refuse(message, f"build it as {_TOPOLOGY}; strategy.engine() also takes an nn.Sequential")


def as_pipeline(model: nn.Layer, plan: PaddlePlan) -> tuple[PipelineLayer, dict[str, str]]:
    """Return this rank's stage and, for a Sequential, the original name of the layer at each position."""
    groups = fleet.get_hybrid_communicate_group()
    names = {}
    is_sequential = isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward
    if is_sequential:
        layers = list(model.named_sublayers(remove_duplicate=False))
        children = [(name, layer) for name, layer in layers if "." not in name]
        if len(children) < plan.parallel.pipeline_stage:
            _refuse(f"the model has {len(children)} layer(s), which is fewer than the stages", "use fewer stages")
        names = {str(position): name for position, (name, _) in enumerate(children)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No shared comm")  # Paddle warns for any model without tied weights
            model = PipelineLayer([layer for _, layer in children], topology=groups.topology())
    require_pipeline_layer(model, plan)
    assert isinstance(model, PipelineLayer)
    if model.get_num_virtual_stages() > 1:
        _refuse("an engine cannot interleave stages", "remove num_virtual_pipeline_stages, or use strategy.prepare()")
    built = pipeline.built_layers(model)
    _refuse_weights_on_two_stages(built)
    _copy_from_rank_0([tensor for _, layer in built for tensor in tensors_of(layer)])
    if is_sequential:
        pipeline.release_other_stages(model, groups.get_stage_id())
    return model, names


def _copy_from_rank_0(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        return
    ranks_without = group.sum_over_ranks([0 if has_values(tensor) else 1 for tensor in tensors])
    for tensor, count in zip(tensors, ranks_without, strict=True):
        if count == 0:
            paddle.distributed.broadcast(tensor.detach(), 0)


def _refuse_weights_on_two_stages(layers: Iterable[tuple[int, nn.Layer]]) -> None:
    stages: dict[int, int] = {}
    for stage, layer in layers:
        for name, parameter in layer.named_parameters():
            first = stages.setdefault(id(parameter), stage)
            if first != stage and not parameter.stop_gradient:
                message = f"stages {first} and {stage} would each train their own copy of {type(layer).__name__}.{name}"
                _refuse(message, f"tie them with SharedLayerDesc, in a {_TOPOLOGY}")


def _refuse(message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError.of("parallel.pipeline_stage", message, hint, code="unsupported-model")
