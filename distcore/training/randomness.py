"""The random number generators that a training loop draws from, and the seeds that each micro-batch gives them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import pickle
import random
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distcore.training import pickles

Restore = Callable[[], object]
_STANDARD = ("python", "numpy")
#: The size of NumPy's ``mt19937_state``: 624 words, and the position in them.
_MT19937_BYTES = 625 * 4


@dataclass(frozen=True)
class RandomGenerator:
    """How to save, restore and seed one global random number generator. Loader workers may get a pickled copy."""

    #: Returns the state as bytes, so that two ranks' states can be compared.
    get_state: Callable[[], bytes]
    #: Restores what ``get_state`` returned.
    set_state: Callable[[bytes], object]
    #: Starts a new stream from a 32-bit seed.
    seed: Callable[[int], object]
    #: Returns a function that puts the present state back. It runs in every step, so it may be a quicker way.
    remember: Callable[[], Restore] | None = None
    #: Whether it is an accelerator's, which a loader's worker must not touch.
    is_on_device: bool = False

    @staticmethod
    def standard() -> dict[str, RandomGenerator]:
        """Python's generator, and NumPy's where NumPy is in use."""
        found = {"python": RandomGenerator(_get_python, _set_python, _seed_python, _remember_python)}
        if "numpy" in sys.modules:
            found["numpy"] = RandomGenerator(_get_numpy, _set_numpy, _seed_numpy, _remember_numpy)
        return found


def _get_python() -> bytes:
    return pickle.dumps(random.getstate())


def _set_python(state: bytes) -> None:
    random.setstate(pickles.loads(state))


def _seed_python(seed: int) -> None:
    random.seed(seed)  # a pickle of the bound method would seed a copy of the generator


def _remember_python() -> Restore:
    return functools.partial(random.setstate, random.getstate())


@functools.cache
def _numpy_random() -> Any:
    return importlib.import_module("numpy.random")


def _get_numpy() -> bytes:
    return pickle.dumps(_numpy_random().get_state(legacy=False))


def _set_numpy(state: bytes) -> None:
    _numpy_random().set_state(pickles.loads(state))


def _seed_numpy(seed: int) -> None:
    _numpy_random().seed(seed)


def _remember_numpy() -> Restore:
    """NumPy's ``get_state`` and ``set_state`` take 50 microseconds, and a copy through its ctypes interface takes 3."""
    numpy_random = _numpy_random()
    source: Any = numpy_random.get_bit_generator() if hasattr(numpy_random, "get_bit_generator") else None
    if type(source) is not numpy_random.MT19937:
        return functools.partial(numpy_random.set_state, numpy_random.get_state(legacy=False))
    address = source.ctypes.state_address
    words = ctypes.string_at(address, _MT19937_BYTES)
    # Normal numbers are made in pairs, and a spare one is kept elsewhere. Drawing it leaves the words as they are.
    spare = numpy_random.standard_normal()
    if ctypes.string_at(address, _MT19937_BYTES) == words:
        *key, position = memoryview(words).cast("I").tolist()
        return functools.partial(numpy_random.set_state, ("MT19937", key, position, 1, spare))

    def put_back() -> None:
        numpy_random.set_bit_generator(source)  # which drops any spare number
        ctypes.memmove(address, words, _MT19937_BYTES)

    put_back()
    return put_back


def restore(
    generators: Mapping[str, RandomGenerator], states: Mapping[str, bytes], reseeded: Collection[str], seed: str
) -> None:
    """Restore the saved ``states``, and start the ``reseeded`` generators on streams that depend only on ``seed``."""
    for name, generator in generators.items():
        if name in states:
            generator.set_state(states[name])
        elif name in reseeded:
            generator.seed(random.Random(seed).getrandbits(32))


def run_seed_from(generators: Mapping[str, RandomGenerator]) -> str:
    """A seed that follows from the framework's generator, which is the one that every seeded script seeds."""
    name = next((name for name in generators if name not in _STANDARD), "python")
    return hashlib.sha256(generators[name].get_state()).hexdigest()[:16]


class Remembered:
    """The generators' states at one moment. Leaving it as a context puts them back."""

    def __init__(self, generators: Iterable[RandomGenerator]) -> None:
        self._restores = [
            generator.remember()
            if generator.remember
            else functools.partial(generator.set_state, generator.get_state())
            for generator in generators
        ]

    def restore(self) -> None:
        for put_back in self._restores:
            put_back()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


@dataclass(frozen=True)
class Seeds:
    """A family of random streams, with one for each place. With no generators, it does nothing."""

    generators: tuple[RandomGenerator, ...] = ()
    #: What tells this family from the others, such as the run's seed and a purpose.
    family: str = ""

    def within(self, part: object) -> Seeds:
        return Seeds(self.generators, f"{self.family}/{part}")

    def on_host(self) -> Seeds:
        return Seeds(tuple(generator for generator in self.generators if not generator.is_on_device), self.family)

    def start(self, place: object) -> None:
        """Seed every generator. Each gets another number, since two of them may run the same algorithm."""
        words = struct.unpack("<16I", hashlib.blake2b(f"{self.family}/{place}".encode()).digest())
        for generator, word in zip(self.generators, words, strict=False):
            generator.seed(word)

    def remembered(self) -> Remembered:
        return Remembered(self.generators)


class PassSeeds:
    """Gives each micro-batch of a step its own random numbers. A backend needs it only to run a pipeline's stages."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds = seeds
        self._interrupted: dict[int, Remembered] = {}

    def call(self, number: int, function: Callable[..., object], *arguments: object) -> object:
        """Call the user's function on the stream of that micro-batch. Its backward pass goes on with the stream."""
        self._seeds.start(number)
        try:
            return function(*arguments)
        except BaseException:  # a pipeline stops the function where it calls the model
            self._interrupted[number] = self._seeds.remembered()
            raise

    @contextmanager
    def in_stage(self, number: int, stage: int) -> Iterator[None]:
        """Run a pipeline stage's layers. The first stage goes on from where the function called the model."""
        with self._seeds.remembered():
            if stage == 0 and number in self._interrupted:
                self._interrupted[number].restore()
            else:
                self._seeds.start(f"{number}/{stage}")
            yield
