"""Read stored values without running the code that a pickle can name."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any, ClassVar

from distcore.errors import DistcoreError

_BUILTINS = "bool bytearray bytes complex dict float frozenset int list range set slice str tuple".split()  # noqa: SIM905
_NUMPY = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
_NUMPY_RANDOM = (
    *("_pickle.__generator_ctor", "_pickle.__randomstate_ctor", "_pickle.__bit_generator_ctor"),
    *("_mt19937.MT19937", "_pcg64.PCG64", "_pcg64.PCG64DXSM", "_philox.Philox", "_sfc64.SFC64"),
    *("bit_generator.SeedSequence", "bit_generator.__pyx_unpickle_SeedSequence"),
)
#: Where distcore's own values are defined. Plugins subclass them.
_VALUE_MODULES = (
    "distcore.config",
    "distcore.plan",
    "distcore.cluster",
    "distcore.findings",
    "distcore.training.metrics",
)


class UntrustedValue(DistcoreError):
    """A stored value is more than data."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"it holds a {name}, which is not plain data, and reading that could run any code; "
            "pass trusted=True to load() if you trust whoever wrote it"
        )
        self.name = name


class DataUnpickler(pickle.Unpickler):
    """An Unpickler for Python's and NumPy's plain data, and for distcore's own values, such as a Plan.

    A backend subclasses it, and adds to ``allowed`` what rebuilds its framework's tensors.
    """

    #: The classes and functions that a pickle may name, as ``module.name``.
    allowed: ClassVar[frozenset[str]] = frozenset(
        {
            *(f"builtins.{name}" for name in _BUILTINS),
            # Protocol 2 uses the names of Python 2.
            *(f"__builtin__.{name}" for name in (*_BUILTINS, "long", "unicode", "xrange")),
            "_codecs.encode",
            *(f"collections.{name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")),
            *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
            *(f"pathlib{inner}.{name}" for inner in ("", "._local") for name in ("PosixPath", "PurePosixPath")),
            *("argparse.Namespace", "types.SimpleNamespace", "decimal.Decimal", "fractions.Fraction"),
            *("random.Random", "uuid.UUID", "numpy.dtype", "numpy.ndarray"),
            *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in _NUMPY),
            *(f"numpy.random.{name}" for name in _NUMPY_RANDOM),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self.allowed:
            return super().find_class(module, name)
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        # Importing a module runs it, so only distcore's and its plugins' are imported.
        if found is None and module.partition(".")[0].partition("_")[0] == "distcore" and "__" not in module:
            found = super().find_class(module, name) if name.isidentifier() else None
        if isinstance(found, type) and any(base.__module__.startswith(_VALUE_MODULES) for base in found.__mro__):
            return found
        raise UntrustedValue(f"{module}.{name}")


def loads(content: bytes) -> Any:
    """``pickle.loads`` for plain data."""
    return DataUnpickler(io.BytesIO(content)).load()
