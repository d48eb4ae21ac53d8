"""The one format in which the backends on PyTorch save, and their exports. These names are for a backend's use."""

from distcore_torch.checkpoint.checkpointer import non_finite
from distcore_torch.checkpoint.chunks import FlatShard
from distcore_torch.checkpoint.collecting import full_state
from distcore_torch.checkpoint.optimizers import Restoration, capture
from distcore_torch.checkpoint.saved import SavedState, older_values
from distcore_torch.checkpoint.state import OptimizerState, TrainingState, first_names
from distcore_torch.checkpoint.writing import BackgroundRanks

__all__ = [
    "BackgroundRanks",
    "FlatShard",
    "OptimizerState",
    "Restoration",
    "SavedState",
    "TrainingState",
    "capture",
    "first_names",
    "full_state",
    "non_finite",
    "older_values",
]
