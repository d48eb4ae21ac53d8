"""What ``distcore rehearse`` and ``distcore verify`` need to know of torch. Importing this does not import torch."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import distcore
from distcore import FileFunction

if TYPE_CHECKING:
    import torch

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
#: The index of ``dropout_p`` among the arguments of ``scaled_dot_product_attention``.
_ATTENTION_DROPOUT = 4


class Torch(distcore.Framework):
    module = "torch"
    slow_modules = ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp")
    file_functions = (
        FileFunction("torch.serialization", "_open_zipfile_writer", "name_or_buffer", "write"),
        FileFunction("torch", "UntypedStorage.from_file", "filename", "read"),  # for torch.load(mmap=True)
        # torch 2.16 has no TorchScript.
        FileFunction("torch", "jit.save", "f", "write", position=1, is_optional=True),
        FileFunction("torch", "jit.load", "f", "read", is_optional=True),
    )

    def caches(self) -> Mapping[str, str]:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        return {
            "TORCH_EXTENSIONS_DIR": f"{cache}/torch_extensions",
            "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{os.environ.get('USER')}",
            "TRITON_CACHE_DIR": "~/.triton/cache",
        }

    def on_update(self, callback: Callable[[], None]) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(lambda *_: callback())

    def seed(self, seed: int) -> None:
        import torch

        torch.manual_seed(seed)

    def to_numpy(self, tensor: torch.Tensor) -> Any:
        tensor = tensor.detach().cpu()
        if tensor.is_nested:
            tensor = tensor.values()
        if tensor.is_floating_point() and tensor.itemsize < 4:
            tensor = tensor.float()
        return tensor.to_dense().numpy(force=True)

    def parameter_names(self, model: torch.nn.Module) -> Collection[str]:
        return [name for name, _ in model.named_parameters(remove_duplicate=False)]

    def perturb(self, model: torch.nn.Module, size: float) -> None:
        import torch

        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in model.parameters():
                weights = parameter.to_local() if hasattr(parameter, "to_local") else parameter
                if weights.is_floating_point():
                    noise = torch.randn(weights.shape, generator=generator).to(weights.device)
                    weights.mul_(1 + size * noise)

    def disable_dropout(self) -> None:
        import torch
        from torch.nn import functional

        attention = functional.scaled_dot_product_attention

        def unchanged(input: torch.Tensor, *arguments: object, **keywords: object) -> torch.Tensor:
            return input

        def attention_without_dropout(*given: Any, **keywords: Any) -> torch.Tensor:
            arguments = list(given)
            if len(arguments) > _ATTENTION_DROPOUT:
                arguments[_ATTENTION_DROPOUT] = 0.0
            keywords.pop("dropout_p", None)
            return attention(*arguments, **keywords)

        def clear_recurrent_dropout(module: torch.nn.Module, inputs: object) -> None:
            if isinstance(module, torch.nn.RNNBase):
                module.dropout = 0.0

        vars(functional).update(dict.fromkeys(_DROPOUTS, unchanged))
        vars(functional).update(scaled_dot_product_attention=attention_without_dropout)
        vars(torch).update(dropout=unchanged)
        torch.nn.modules.module.register_module_forward_pre_hook(clear_recurrent_dropout)
