"""The uses of Lightning's private API, and the checks that make a rename in Lightning an error.

Reading a name that is gone fails by itself. Assigning to one, or overriding one, would silently do nothing, so that
goes through ``replace`` or ``overrides``.
"""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import distcore

_OLDEST = (2, 4)
_NEXT_MAJOR = (3, 0)
_ABSENT = object()

Method = TypeVar("Method", bound=Callable[..., object])

if TYPE_CHECKING:

    class Mixin(Any):  # type: ignore[misc]
        """The base of a mixin for classes of the Trainer and of Fabric, in either copy of Lightning."""
else:
    Mixin = object


class QuickCallback(Mixin):
    """A callback that the Trainer does not call in mid-batch. It times even a hook that is empty."""

    on_before_zero_grad = None
    on_before_backward = None
    on_after_backward = None
    on_before_optimizer_step = None
    on_train_batch_start = None


def require_known_version(package: str) -> None:
    version = importlib.import_module(package.partition(".")[0]).__version__
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < _OLDEST:
        raise distcore.PluginError(f"distcore-lightning needs Lightning 2.4 or later, not {version}; upgrade it")
    if release >= _NEXT_MAJOR:
        message = f"distcore-lightning is made for Lightning 2, and may not work with {version}"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)


def require(owner: object, name: str) -> None:
    """Raise unless ``owner``, which is a module, a class or an object of Lightning's, has this attribute."""
    if inspect.getattr_static(owner, name, _ABSENT) is _ABSENT:
        place = getattr(owner, "__name__", type(owner).__name__)
        raise distcore.PluginError(
            f"{place} has no {name} in this version of Lightning, and training could be wrong without it; upgrade "
            "distcore-lightning, or install a tested version: pip install 'distcore-lightning[framework]'"
        )


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that must already exist."""
    require(owner, name)
    setattr(owner, name, value)


def overrides(method: Method) -> Method:
    """Mark a mixin's method that Lightning must call, for ``require_overridden``."""
    method.overrides_lightning = True  # type: ignore[attr-defined]
    return method


def require_overridden(mixin: type, base: type) -> None:
    """Raise unless Lightning's class has every method that the mixin means to override."""
    for ancestor in mixin.__mro__:
        for name, member in vars(ancestor).items():
            function = member.fget if isinstance(member, property) else member
            if getattr(function, "overrides_lightning", False):
                require(base, name)


def do_nothing(*_: object) -> None:
    pass
