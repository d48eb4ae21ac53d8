"""Make Transformers' ``generate`` work on a model that is laid out over the ranks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

from torch import nn

import distcore

#: Makes the context in which an outermost call of ``generate`` runs.
Around = Callable[[], AbstractContextManager[object]]


def surround_generate(model: nn.Module, around: Around) -> None:
    """From now on, run the model's ``generate`` inside a context."""
    generate: Any = model.generate

    @functools.wraps(generate)
    def surrounded(*arguments: object, **keywords: object) -> object:
        with around():
            return generate(*arguments, **keywords)

    vars(model)["generate"] = surrounded


@contextmanager
def unsynchronised(models: Iterable[nn.Module], after: Callable[[], None]) -> Iterator[None]:
    """In this block ``generate`` makes no collective of its own, whatever its ``synced_gpus``.

    With that option, every rank must call it equally often, and a rank that has finished runs on past its last
    position. Without, a sharded model's ranks wait for each other. The Engine keeps the ranks together instead.

    Args:
        models: The models whose modules may generate.
        after: Called when an outermost ``generate`` returns.
    """
    depth = 0

    def run(generate: Callable[..., object], *arguments: object, **keywords: object) -> object:
        nonlocal depth
        depth += 1
        try:
            result = generate(*arguments, **keywords | {"synced_gpus": False})
        finally:
            depth -= 1
        if not depth:
            after()
        return result

    with _running_through(run, models):
        yield


def refused(model: nn.Module) -> AbstractContextManager[None]:
    """The block for a pipeline, whose stages run one call of the model for each micro-batch."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise distcore.DistcoreError(
            "generate() calls the model once for each token, which a pipeline cannot do; "
            "use parallel.model_parallel or parallel.zero_stage 3 in place of parallel.pipeline_stage"
        )

    return _running_through(refuse, [model])


@contextmanager
def _running_through(run: Callable[..., object], models: Iterable[nn.Module]) -> Iterator[None]:
    """In this block, each module's ``generate`` is ``run``, which gets the real one as its first argument."""
    modules = {id(module): module for model in models for module in model.modules()}
    with ExitStack() as stack:
        for module in modules.values():
            kind: type = type(module)
            if _takes_synced_gpus(kind):
                generate: Any = module.generate
                stack.enter_context(_replaced(module, functools.wraps(generate)(functools.partial(run, generate))))
        yield


@functools.cache
def _takes_synced_gpus(kind: type) -> bool:
    """A model's own ``generate`` may only pass its keywords on to the one that it inherits."""
    methods = [vars(base)["generate"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("generate"))]
    signatures = [inspect.signature(method).parameters for method in methods]
    if not any("synced_gpus" in parameters for parameters in signatures):
        return False
    own = signatures[0]
    return "synced_gpus" in own or any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())


@contextmanager
def _replaced(module: nn.Module, generate: Callable[..., object]) -> Iterator[None]:
    earlier = vars(module).get("generate")
    vars(module)["generate"] = generate
    try:
        yield
    finally:
        if earlier is None:
            del vars(module)["generate"]
        else:
            vars(module)["generate"] = earlier
