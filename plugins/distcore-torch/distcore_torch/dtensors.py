"""Tensors that may be DTensors, without the slow import of that class."""

from typing import Any


def is_spread(tensor: Any) -> bool:
    """Whether it is a DTensor, which is slow to import where none is used."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_spread(tensor) else tensor
