"""Run fleet's pipeline schedule on micro-batches of any size and with any loss function. Paddle 3.0 to 3.3.

fleet's public ``train_batch`` takes only equal micro-batches of the shapes that it first saw, uses the PipelineLayer's
own loss, switches the model to training mode, and steps the optimizer whatever the gradients hold.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel
from paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication import P2pHelper

import distcore
from distcore_paddle.workarounds import replace, require


def pipelines_of(model: nn.Layer) -> list[list[int]] | None:
    """The ranks of each pipeline, as the model sees them. Given only num_stages, it guesses, and ignores sharding."""
    return sorted(model._topo.get_comm_list("pipe")) if isinstance(model, PipelineLayer) else None


def built_layers(model: PipelineLayer) -> list[tuple[int, nn.Layer]]:
    """The layers that were passed already built, which every rank therefore holds, each with its stage."""
    layers = enumerate(model._layers_desc)
    return [(model.get_stage_from_index(index), layer) for index, layer in layers if isinstance(layer, nn.Layer)]


def release_other_stages(model: PipelineLayer, stage: int) -> None:
    layers = enumerate(model._layers_desc)
    model._layers_desc = [layer if model.get_stage_from_index(index) == stage else None for index, layer in layers]


def copies_of_shared_weights(model: nn.Layer) -> list[Tensor]:
    """The parameters of a SharedLayerDesc that an earlier stage holds as well."""
    if not isinstance(model, PipelineLayer):
        return []
    copies = []
    for shared in model.shared_comm.values():
        if paddle.distributed.get_rank() != min(shared["ranks"]):
            names = shared["weight_attr"]
            if isinstance(names, str):
                names = [names]
            copies += [getattr(shared["layer"], name) for name in names]
    return copies


def schedule_for(model: PipelineLayer) -> PipelineParallel:
    """``fleet.distributed_model`` would also cast the weights to bf16."""
    # The Engine copies the weights between data ranks itself. fleet's copy fails on a buffer that has no values yet.
    replace(model, "_obtain_parameters_buffers", dict)
    try:
        return PipelineParallel(model, fleet.get_hybrid_communicate_group(), fleet.fleet._user_defined_strategy)
    finally:
        del model._obtain_parameters_buffers


def loss_function_of(pipeline: PipelineParallel) -> Callable[[Any, Any], Tensor] | None:
    function: Callable[[Any, Any], Tensor] | None = pipeline._layers._loss_fn[0]
    return function


def run(
    pipeline: PipelineParallel,
    sizes: Sequence[int],
    inputs_of: Callable[[int], tuple[Any, ...]],
    loss_of: Callable[[int, object], Tensor],
    in_stage: Callable[[int, int], contextlib.AbstractContextManager[None]],
    is_training: bool,
    scaler: paddle.amp.GradScaler | None,
) -> None:
    """Run a micro-batch for each of ``sizes``. The first stage calls ``inputs_of``, and the last ``loss_of``.

    Each forward pass runs in ``in_stage``, which takes the numbers of the micro-batch and of the stage.
    """
    model = pipeline._layers
    count = len(sizes)
    is_interleaved = type(pipeline) is not PipelineParallel
    has_dynamic_shapes = hasattr(pipeline, "_dynamic_shape") and not is_interleaved
    if (len(set(sizes)) > 1 and not has_dynamic_shapes) or (is_interleaved and count != pipeline.accumulate_steps):
        raise distcore.DistcoreError(
            f"this pipeline needs a full step of equal micro-batches, but got the sizes {list(sizes)}; "
            "drop the short batch, or use Paddle 3.3 without num_virtual_pipeline_stages"
        )
    numbers = iter(range(count))

    def data() -> Iterator[tuple[object, None]]:
        for number in range(count):
            inputs = inputs_of(number) if pipeline.stage_id == 0 else (None,)
            yield inputs[0] if len(inputs) == 1 else inputs, None

    def loss(output: object, labels: None) -> Tensor:
        return loss_of(next(numbers), output).astype("float32") * count  # the schedule divides by that

    layers = model.forward
    passes_of_chunk: Counter[int] = Counter()

    def forward(*arguments: object, **keywords: Any) -> Any:
        chunk = keywords.get("chunk_id") or 0  # an interleaved schedule has several stages on each rank
        passes_of_chunk[chunk] += 1
        with in_stage(passes_of_chunk[chunk] - 1, chunk * pipeline.num_stages + pipeline.stage_id):
            return layers(*arguments, **keywords)

    with contextlib.ExitStack() as stack:

        def override(owner: object, name: str, value: object) -> None:
            require(owner, name)
            stack.callback(setattr, owner, name, getattr(owner, name))
            replace(owner, name, value)

        override(model, "forward", forward)
        override(model, "_loss_fn", [loss])
        override(pipeline, "loss_fn_idx", 0)
        if not is_interleaved:
            override(pipeline, "accumulate_steps", count)
            options = {"dynamic_shape": True} if has_dynamic_shapes else {}
            override(pipeline, "_p2p_helper", P2pHelper(True, **options))  # a helper remembers the shapes that it sent
        pipeline.set_virtual_pipeline_rank(0)
        if not is_training:
            pipeline.eval_batch(data(), compute_loss=True)
            return
        if pipeline.stage_id == 0:
            override(model, "forward", _always_differentiable(model.forward))
        pipeline.forward_backward_pipeline(data(), scaler)


def _always_differentiable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a first stage's forward so that its output takes a gradient.

    The schedule waits for the gradient of the first stage's output, which has none if the stage is frozen.
    """

    def attach(tensor: Tensor) -> Tensor:
        if not paddle.is_floating_point(tensor):
            return tensor
        leaf = tensor.detach()
        leaf.stop_gradient = False
        return leaf * 1  # the schedule frees what it has sent, which a leaf does not survive

    def wrapped(*arguments: object, **keywords: object) -> Any:
        output = forward(*arguments, **keywords)
        if isinstance(output, Tensor) and output.stop_gradient:
            return attach(output)
        if isinstance(output, tuple) and all(tensor.stop_gradient for tensor in output):
            first = next((index for index, tensor in enumerate(output) if paddle.is_floating_point(tensor)), None)
            return tuple(attach(tensor) if index == first else tensor for index, tensor in enumerate(output))
        return output

    return wrapped
