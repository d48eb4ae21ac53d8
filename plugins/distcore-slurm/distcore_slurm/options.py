"""The ``slurm`` section of a config."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

import distcore

_UNLIMITED = ("unlimited", "infinite")


def seconds_in(time: str) -> int | None:
    """A time limit as sbatch reads it, in which ``12:00`` is twelve minutes. None means that there is no limit."""
    if time.lower() in _UNLIMITED:
        return None
    if not re.fullmatch(r"([0-9]{1,6}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}", time):
        raise ValueError("expected MINUTES, MINUTES:SECONDS, HOURS:MM:SS, DAYS-HOURS[:MM[:SS]] or unlimited")
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False)) or None


def _shell_text(value: str) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("a batch script cannot hold a NUL or text that is not Unicode")
    if "${env:" in value:
        raise ValueError(
            "${env:NAME} is expanded on the ranks, which is too late for a batch script; "
            'use --set slurm.KEY="$NAME" on the command line, or $NAME in a setup line'
        )
    return value


def one_line(value: str) -> str:
    """Check a value for a directive, which cannot span lines."""
    if not value.strip() or re.search(r"[\x00-\x1f\x7f\x85\u2028\u2029]", value):
        raise ValueError("expected one line of text, with no control characters")
    return _shell_text(value)


def _digits_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _time(value: object) -> str:
    time = str(_digits_as_text(value)).strip() if isinstance(value, int | str) else ""
    seconds_in(time)
    return time


def _gpus(value: object) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+:[1-9][0-9]{0,5}(,[\w.-]+:[1-9][0-9]{0,5})*", value, re.ASCII):
        return value
    try:
        count = distcore.as_integer(value)
        if count >= 0:
            return count
    except ValueError:
        pass
    raise ValueError("expected a count such as 4, or a type and a count such as a100:4")


def _program(value: str) -> str:
    if value.startswith("-"):
        raise ValueError("expected the name or path of a Python interpreter")
    return value


def _setup_line(value: str) -> str:
    if re.search(r"^\s*#(SBATCH|SLURM|PBS|BSUB)\b", value, re.MULTILINE):
        raise ValueError("a directive does not belong among the shell lines; put it in slurm.options")
    if "\r" in value:
        raise ValueError("sbatch refuses carriage returns; end lines with a plain newline")
    return _shell_text(value)


def _option_value(value: object) -> str | bool:
    if not isinstance(value, str | int | float):
        raise ValueError("expected text, a number, or true for an option that takes no value")
    return value if isinstance(value, bool) else one_line(str(value))


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


_Line = Annotated[str, BeforeValidator(_digits_as_text), AfterValidator(one_line)]
_SCALAR_SCHEMA = {"type": ["string", "number", "boolean"]}
_Options = Annotated[
    dict[str, Annotated[str | bool, BeforeValidator(_option_value), WithJsonSchema(_SCALAR_SCHEMA)]],
    BeforeValidator(lambda value: {} if value is None else value),
]


class Container(distcore.Options):
    """A container for Pyxis, Slurm's plugin for enroot."""

    image: _Line = Field(description="`REGISTRY#IMAGE:TAG`, or the path of a squashfs file.")
    mounts: Annotated[list[_Line], BeforeValidator(_as_list)] = Field(
        [], description="More folders to mount, each as `PATH` or `SOURCE:DESTINATION[:FLAGS]`."
    )


class SlurmOptions(distcore.Options):
    """What ``distcore submit --to slurm`` asks of sbatch."""

    partition: _Line | None = Field(None, description="The partition, or several joined by commas.")
    account: _Line | None = Field(None, description="The account to charge.")
    time: Annotated[str | int, BeforeValidator(_time)] | None = Field(
        None, description="The time limit as sbatch reads it: `90` (minutes), `12:00:00` or `2-00:00:00`."
    )
    gpus_per_node: Annotated[int | str, BeforeValidator(_gpus)] | None = Field(
        None, description="A count, or `TYPE:COUNT`. Default: one for each worker where the accelerator is `gpu`."
    )
    cpus_per_task: Annotated[int, Field(ge=1), BeforeValidator(distcore.as_integer)] | None = Field(
        None, description="CPUs for each node's one task, which its workers share. Default: at least one each."
    )
    setup: Annotated[list[Annotated[str, AfterValidator(_setup_line)]], BeforeValidator(_as_list)] = Field(
        [], description="Shell lines that run before srun. The job ends at the first that fails."
    )
    python: Annotated[_Line, AfterValidator(_program)] | None = Field(
        None, description="The interpreter on the nodes. Default: the submitting one, or `python` in a container."
    )
    options: _Options = Field({}, description="Any other sbatch option by its long name; `true` if it takes no value.")
    srun_options: _Options = Field({}, description="Options for the job's `srun`, written in the same way.")
    container: Annotated[
        Container | None, BeforeValidator(lambda value: {"image": value} if isinstance(value, str) else value)
    ] = Field(None, description="The Pyxis container that each node runs in: an image, or `image` and `mounts`.")
    snapshot_folder: _Line | None = Field(
        None, description="Where `--snapshot` puts the code; the nodes must see it. Default: `.distcore/snapshots`."
    )
    requeue: Annotated[bool, BeforeValidator(distcore.as_boolean)] = Field(
        False, description="Warn the job before its time limit, and queue it again if it stops through `should_stop()`."
    )
