"""Quick walks over a model, for what runs at every step. Paddle 3.0 to 3.3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import nn


def all_layers(model: nn.Layer) -> list[nn.Layer]:
    """The model and its layers. It is several times quicker than ``sublayers``."""
    layers = [model]
    seen = {id(model)}
    for layer in layers:
        for inner in layer._sub_layers.values():
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                layers.append(inner)
    return layers


def own_tensors(layer: nn.Layer) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A layer's parameters and buffers by name, without those of the layers in it. Some may be None."""
    return layer._parameters, layer._buffers
