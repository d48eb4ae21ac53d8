"""Compare trained weights with a reference, in a way that a wrong result cannot pass by accident."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any


def weight_difference(
    actual: Mapping[str, Any], expected: Mapping[str, Any], initial: Mapping[str, Any] | None = None
) -> float:
    """The largest difference between two states, whose values are tensors of any framework, arrays or nested lists.

    Raises AssertionError on an empty state, on names or shapes that differ, and on a number that is not finite. Given
    the ``initial`` state, it also raises where the reference has not moved, or an entry has moved only there.
    """
    assert expected, "the reference has no weights"
    missing = sorted(expected.keys() - actual.keys())
    unexpected = sorted(actual.keys() - expected.keys())
    assert not missing, f"the state lacks {missing}"
    assert not unexpected, f"the reference lacks {unexpected}"
    differences = {name: _difference(name, actual[name], expected[name]) for name in expected}
    if initial is not None:
        moved = [name for name in expected if _difference(name, expected[name], initial[name]) > 1e-5]
        assert moved, "the reference's weights did not move, so the comparison shows nothing"
        still = [name for name in moved if not _difference(name, actual[name], initial[name])]
        assert not still, f"{still} did not move"
    return max(differences.values())


def _difference(name: str, first: Any, second: Any) -> float:
    return max(_differences(name, _as_lists(first), _as_lists(second)), default=0.0)


def _as_lists(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _differences(name: str, first: Any, second: Any) -> Iterator[float]:
    if isinstance(first, list) or isinstance(second, list):
        is_alike = isinstance(first, list) and isinstance(second, list) and len(first) == len(second)
        assert is_alike, f"{name} has another shape than the reference's"
        for pair in zip(first, second, strict=True):
            yield from _differences(name, *pair)
    else:
        assert math.isfinite(first - second), f"{name} holds {first}, and the reference {second}"
        yield abs(first - second)
