"""The random number generators that a training loop draws from."""

from __future__ import annotations

import importlib
import pickle
import random
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class RandomGenerator:
    """How to save and restore one global random number generator."""

    #: Returns the state as bytes, so that two ranks' states can be compared.
    get_state: Callable[[], bytes]
    #: Restores what ``get_state`` returned.
    set_state: Callable[[bytes], object]
    #: Starts a new stream from a 32-bit seed.
    seed: Callable[[int], object]

    @staticmethod
    def standard() -> dict[str, RandomGenerator]:
        """Python's generator, and NumPy's where NumPy is in use."""
        found = {
            "python": RandomGenerator(
                lambda: pickle.dumps(random.getstate()), lambda state: random.setstate(pickle.loads(state)), random.seed
            )
        }
        if "numpy" in sys.modules:
            numpy_random = importlib.import_module("numpy.random")
            found["numpy"] = RandomGenerator(
                lambda: pickle.dumps(numpy_random.get_state(legacy=False)),
                lambda state: numpy_random.set_state(pickle.loads(state)),
                numpy_random.seed,
            )
        return found


def restore(
    generators: Mapping[str, RandomGenerator], states: Mapping[str, bytes], reseeded: Collection[str], seed: str
) -> None:
    """Restore the saved ``states``, and start the ``reseeded`` generators on streams that depend only on ``seed``."""
    for name, generator in generators.items():
        if name in states:
            generator.set_state(states[name])
        elif name in reseeded:
            generator.seed(random.Random(seed).getrandbits(32))
