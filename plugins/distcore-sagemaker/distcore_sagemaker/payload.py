"""How a job reaches its hosts: as hyperparameters, which hold far more than variables or container arguments do."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import distcore

# The toolkit passes every hyperparameter to the script as an argument, except those with its own prefix.
PREFIX = "sagemaker_distcore_"
LONGEST_VALUE = 2500
#: The input channel that carries a snapshot, and the one file in it.
SNAPSHOT_CHANNEL = "distcore_snapshot"
SNAPSHOT_ARCHIVE = "snapshot.tar.gz"
# Only a job with a snapshot needs version 2, so that other jobs still run on images with an older release.
_VERSION = "1"
_VERSION_WITH_SNAPSHOT = "2"


@dataclass(frozen=True, kw_only=True)
class Payload:
    """A Job's ``arguments`` and ``config``, and whether the image's toolkit starts the ranks."""

    arguments: Sequence[str]
    config: str
    uses_toolkit: bool
    #: Where to unpack the snapshot, if the job has one.
    snapshot_folder: str | None = None

    def to_hyperparameters(self) -> dict[str, str]:
        values = {f"{PREFIX}version": _VERSION, f"{PREFIX}launcher": "toolkit" if self.uses_toolkit else "distcore"}
        if self.snapshot_folder is not None:
            values |= {f"{PREFIX}version": _VERSION_WITH_SNAPSHOT, f"{PREFIX}snapshot": self.snapshot_folder}
        for name, text in (("arguments", json.dumps(self.arguments)), ("config", self.config)):
            for part, start in enumerate(range(0, len(text), LONGEST_VALUE)):
                values[f"{PREFIX}{name}_{part}"] = text[start : start + LONGEST_VALUE]
        return values

    @classmethod
    def from_hyperparameters(cls, values: Mapping[str, str]) -> Payload:
        version = values.get(f"{PREFIX}version")
        if version not in (_VERSION, _VERSION_WITH_SNAPSHOT):
            raise distcore.LaunchError(
                f"this distcore-sagemaker runs jobs of version {_VERSION} or {_VERSION_WITH_SNAPSHOT}, and "
                f"{PREFIX}version is {version}; submit with `distcore submit`, from the release that the image has"
            )

        def joined(name: str) -> str:
            keys = (f"{PREFIX}{name}_{part}" for part in itertools.count())
            return "".join(values[key] for key in itertools.takewhile(values.__contains__, keys))

        return cls(
            arguments=json.loads(joined("arguments")),
            config=joined("config"),
            uses_toolkit=values[f"{PREFIX}launcher"] == "toolkit",
            snapshot_folder=values.get(f"{PREFIX}snapshot"),
        )

    @property
    def launcher_flags(self) -> list[str]:
        """The words between ``-m distcore run`` and the script. Each flag is one word."""
        return list(itertools.takewhile(lambda word: word.startswith("--") and word != "--", self.arguments[3:]))

    def script_command(self, python: str) -> list[str]:
        """The script and its arguments, with no launcher in front."""
        flags = self.launcher_flags
        words = list(self.arguments[3 + len(flags) :])
        if "--no-python" in flags:
            return words[1:] if words[0] == "--" else words
        return [python, "-u", *(["-m"] if "--module" in flags else []), *words]
