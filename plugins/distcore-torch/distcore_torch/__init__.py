"""PyTorch process groups, device meshes and one training loop for every layout, for distcore."""

from distcore_torch.group import ProcessGroupStrategy

__all__ = ["ProcessGroupStrategy"]
