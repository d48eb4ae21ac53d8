"""What a backend tells of its framework's gradient graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar


class GradientGraph(ABC):
    """The graph that a framework records for its backward pass. Each node has a ``name()``."""

    tensor_class: ClassVar[type]
    #: The names of the nodes that add up, that average, and that multiply or divide.
    sums: ClassVar[frozenset[str]]
    means: ClassVar[frozenset[str]]
    products: ClassVar[frozenset[str]]
    #: Those that add, subtract, cast or reshape.
    linear: ClassVar[frozenset[str]]
    #: Those that apply some other function to each element.
    non_linear: ClassVar[frozenset[str]]
    #: Those that can leave some values out, by a mask or by their labels.
    maskings: ClassVar[frozenset[str]]
    #: Those that join tensors.
    stacks: ClassVar[frozenset[str]]

    @abstractmethod
    def node_of(self, tensor: Any) -> Any:
        """The node that computes the tensor's gradient; None if it has none."""

    @abstractmethod
    def key_of(self, node: Any) -> Hashable:
        """What identifies a node without keeping it alive."""

    @abstractmethod
    def inputs_of(self, node: Any) -> Sequence[Any]:
        """The nodes of those of an operation's operands that have one, in order. A parameter's node has none."""

    @abstractmethod
    def detach(self, tensor: Any) -> Any:
        """The tensor, in a form that does not keep its graph alive."""

    @abstractmethod
    def is_mask(self, value: object) -> bool:
        """Whether it is a tensor of booleans."""

    def has_gradient(self, tensor: Any) -> bool:
        """Whether a gradient flows from the tensor to any weight."""
        return self.node_of(tensor) is not None
