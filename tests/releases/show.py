"""Print the releases of the frameworks that are installed."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

for name in ("torch", "deepspeed", "lightning", "transformers", "peft", "mindspore"):
    with suppress(PackageNotFoundError):
        print(name, version(name))
