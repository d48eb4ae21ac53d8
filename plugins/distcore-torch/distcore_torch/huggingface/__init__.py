"""Hugging Face models in any layout: ``strategy.engine(pretrained(name), make_optimizer, causal_lm_loss)``."""

from typing import TYPE_CHECKING

import distcore

__all__ = ["DistcoreCallback", "causal_lm_loss", "last_checkpoint", "pretrained"]

if TYPE_CHECKING:
    from distcore_torch.huggingface.callback import DistcoreCallback, last_checkpoint
    from distcore_torch.huggingface.loading import pretrained
    from distcore_torch.huggingface.loss import causal_lm_loss
else:  # the Engine imports this package for every model, also where Transformers is not installed
    __getattr__ = distcore.lazy_exports(
        __name__, pretrained="loading", causal_lm_loss="loss", DistcoreCallback="callback", last_checkpoint="callback"
    )
