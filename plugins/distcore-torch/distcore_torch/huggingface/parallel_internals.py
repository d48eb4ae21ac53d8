"""The private parts of Transformers on which context and expert parallelism rest. They were tested on 5.27."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from distcore_torch.huggingface.models import refuse

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh

#: Takes ``(module, query, key, value, mask, **keywords)``, and returns the output and any weights.
AttentionFunction = Callable[..., tuple[Any, Any]]
#: The name, in Transformers' registry, of the exchange that sends each token to its experts' ranks.
DISPATCH = "all_to_all"


def _refuse_version(key: str) -> NoReturn:
    message = "it needs parts of Transformers 5.27 that this environment lacks"
    refuse(f"parallel.{key}", message, "run: pip install 'transformers==5.27.*'")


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


def require_expert_parallelism() -> Any:
    """Return Transformers' module for it."""
    try:
        module = importlib.import_module("transformers.distributed.expert_parallel")
    except ImportError:
        _refuse_version("expert_parallel")
    if not all(hasattr(module, name) for name in ("apply_expert_parallelism", "EPImplementationInterface")):
        _refuse_version("expert_parallel")
    return module


def split_experts(
    model: nn.Module, styles: Mapping[str, str], expert_ranks: DeviceMesh, tensor_ranks: DeviceMesh
) -> None:
    """Make the experts' weights DTensors, and have their modules exchange tokens. ``tensor_ranks`` share a batch."""
    # A module's exchange is made for as many experts as its weights have by then.
    weights_first = dict(sorted(styles.items(), key=lambda entry: -entry[0].count(".")))
    require_expert_parallelism().apply_expert_parallelism(model, expert_ranks, tensor_ranks, weights_first, DISPATCH)


def replace_dispatch(dispatch: Callable[..., Any]) -> None:
    """Have ``dispatch(run_experts, states, choices, weights)`` stand for the exchange of tokens."""

    def for_module(experts: Any, *_: object) -> Callable[..., Any]:
        return functools.partial(dispatch, experts.forward)

    require_expert_parallelism().EPImplementationInterface.register(DISPATCH, for_module)
