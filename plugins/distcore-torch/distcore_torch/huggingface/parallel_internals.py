"""The private parts of Transformers on which context and expert parallelism rest. They were tested on 5.27."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import distcore

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedModel

#: Takes ``(module, query, key, value, mask, **keywords)``, and returns the output and any weights.
AttentionFunction = Callable[..., tuple[Any, Any]]
#: The name, in Transformers' registry, of the exchange that sends each token to its experts' ranks.
DISPATCH = "all_to_all"


def _refuse_version(key: str) -> NoReturn:
    import transformers

    raise distcore.PluginError(
        f"parallel.{key} needs parts of Transformers 5.27 that version {transformers.__version__} lacks; "
        "run: pip install 'transformers==5.27.*'"
    )


@functools.cache
def wrap_attention_functions(wrap: Callable[[AttentionFunction], AttentionFunction]) -> None:
    """From now on, every model calls ``wrap`` on the attention function that it has looked up.

    Registering a function under a new name would not do: masks, kernels and models' own code all go by the name.
    """
    from transformers import modeling_utils

    functions: Any = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", None)
    look_up = getattr(functions, "get_interface", None)
    if look_up is None:
        _refuse_version("context_parallel")
    functions.get_interface = lambda *arguments, **keywords: wrap(look_up(*arguments, **keywords))


def expert_styles(transformer: PreTrainedModel) -> dict[str, str]:
    """The model's ``ep_plan``, with an entry for each module and parameter that its patterns match."""
    expand = getattr(transformer, "_expand_parallel_plan", None)
    if expand is None:
        _refuse_version("expert_parallel")
    return dict(expand(getattr(transformer, "ep_plan", None) or {}))


def split_experts(
    transformer: PreTrainedModel, styles: Mapping[str, str], expert_ranks: DeviceMesh, tensor_ranks: DeviceMesh
) -> None:
    """Make the experts' weights DTensors, and have their modules exchange tokens. ``tensor_ranks`` share a batch."""
    try:
        from transformers.distributed.expert_parallel import apply_expert_parallelism
    except ImportError:
        _refuse_version("expert_parallel")
    apply_expert_parallelism(transformer, expert_ranks, tensor_ranks, dict(styles), DISPATCH)


def replace_dispatch(dispatch: Callable[..., Any]) -> None:
    """Have ``dispatch(run_experts, states, choices, weights)`` stand for the exchange of tokens."""
    try:
        from transformers.distributed.expert_parallel import EPImplementationInterface
    except ImportError:
        _refuse_version("expert_parallel")

    def for_module(experts: Any, *_: object) -> Callable[..., Any]:
        return functools.partial(dispatch, experts.forward)

    EPImplementationInterface.register(DISPATCH, for_module)
