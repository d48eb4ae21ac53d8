"""Plain SGD for the tables of a script that uses SGD, in the async and heter modes of Paddle 3.0.

Paddle means to choose its SGD rule for them, but a misplaced ``else`` gives them Adam. That rule needs a second repair:
the push multiplies each gradient by the batch size, which only the other rules divide out again.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle.base import core
from paddle.base.framework import Block, Operator
from paddle.distributed.ps.the_one_ps import Accessor, SparseTable
from paddle.static import Program

import distcore
from distcore_paddle.parameter_server.tables import NO_BOUNDS
from distcore_paddle.workarounds import original, replace

#: The accessors whose rows hold any rule's state, in the layout below.
_ACCESSORS = ("SparseAccessor", "CtrCommonAccessor")
#: A saved row has its id, five statistics and its first column; that column's state; and, once the row has been
#: trained, its other columns and their state. SGD has no state.
_HEAD = 7
_ADAM_STATE_OF_FIRST_COLUMN = 4
_ROWS_TO_INSPECT = 10_000
#: The calls that load a saved folder, each with the position of the folder among its arguments.
_LOADS = {"load_model": 0, "load_sparse": 0, "load_one_table": 1}


class SgdTables:
    """The tables that are given plain SGD: those of an SGD script whose settings choose no rule."""

    def __init__(self) -> None:
        #: For each table's id, the number of its columns after the first. Filled as fleet describes the tables.
        self._other_columns: dict[int, int] = {}

    def install(self) -> None:
        """Patch fleet. Call it in every role, before the tables are described."""
        describe_table = original(SparseTable, "_set")
        describe_accessor = original(Accessor, "_set")
        chosen: list[Any] = []

        @functools.wraps(describe_accessor)
        def choose_sgd(accessor: Accessor, settings: Any, name: str, program_id: int, job: Any, optimizer: Any) -> None:
            if optimizer.accessor_class == "sgd" and _leaves_rule_open(settings):
                chosen.append(settings)
                for rule in (settings.embed_sgd_param, settings.embedx_sgd_param):
                    rule.name = "SparseNaiveSGDRule"
                    if not rule.naive.weight_bounds:
                        rule.naive.weight_bounds.extend(NO_BOUNDS)
            describe_accessor(accessor, settings, name, program_id, job, optimizer)

        @functools.wraps(describe_table)
        def note_sgd_table(table: SparseTable, description: Any) -> None:
            chosen.clear()
            describe_table(table, description)
            if chosen:
                self._other_columns[description.table_id] = description.accessor.embedx_dim

        replace(Accessor, "_set", choose_sgd)
        replace(SparseTable, "_set", note_sgd_table)
        for name, position in _LOADS.items():
            self._convert_before(name, position)

    def unscale_pushes(self, program: Program) -> None:
        """Make the program push these tables' gradients as they are."""
        for block in program.blocks:
            for op in list(block.ops):
                if op.type == "distributed_push_sparse" and op.attr("table_id") in self._other_columns:
                    _add_padding_slots(block, op)

    def _convert_before(self, name: str, position: int) -> None:
        servers = vars(core)["DistFleetWrapper"]  # only in builds that have servers
        load = original(servers, name)

        @functools.wraps(load)
        def convert_and_load(client: object, *arguments: Any) -> None:
            with self._without_adams_state(Path(arguments[position])) as converted:
                folder = str(converted) if converted else arguments[position]
                load(client, *arguments[:position], folder, *arguments[position + 1 :])

        replace(servers, name, convert_and_load)

    @contextlib.contextmanager
    def _without_adams_state(self, folder: Path) -> Iterator[Path | None]:
        """A temporary copy of a folder whose tables were saved under Adam's rule; None if it needs no conversion.

        Stock Paddle and distcore 0.1 saved such folders, and a server would take their moments for weights.
        """
        columns = {f"{table:03}": count for table, count in self._other_columns.items()}
        outdated = [table for table, count in columns.items() if _has_adams_state(folder / table, count)]
        if not outdated:
            yield None
            return
        with tempfile.TemporaryDirectory(prefix=".distcore-", dir=folder.parent) as name:  # where the servers see it
            copy = Path(name).absolute()
            for entry in folder.iterdir():
                if entry.name in outdated:
                    _copy_weights(entry, copy / entry.name, columns[entry.name])
                else:
                    (copy / entry.name).symlink_to(entry.absolute())
            yield copy


def _leaves_rule_open(settings: Any) -> bool:
    if settings.HasField("accessor_class") and settings.accessor_class not in _ACCESSORS:
        return False
    rules = (settings.embed_sgd_param, settings.embedx_sgd_param)
    return not any(rule.HasField(field) for rule in rules for field in ("name", "adam", "adagrad"))


def _add_padding_slots(block: Block, push: Operator) -> None:
    """Keep a push from scaling its gradients.

    The push leaves gradients unscaled if its slots differ in size. Add two that do, with only ids that it skips.
    """
    placement = {name: push.attr(name) for name in ("op_role", "op_device")}
    ids = list(push.input("Ids"))
    gradients = list(push.output("Outputs"))
    for rows in (1, 2):
        prefix = f"distcore_padding_{push.attr('table_id')}_{rows}"
        constants = {
            f"{prefix}_ids": ([rows, 1], "int64", push.attr("padding_idx")),
            f"{prefix}_rows": ([rows, push.attr("size")], "float32", 0),
        }
        for name, (shape, dtype, value) in constants.items():
            variable = block.create_var(name=name, shape=shape, dtype=dtype)
            attributes = {"shape": shape, "dtype": variable.dtype, "str_value": str(value), **placement}
            block._insert_op(block.ops.index(push), type="fill_constant", outputs={"Out": variable}, attrs=attributes)
        ids.append(f"{prefix}_ids")
        gradients.append(f"{prefix}_rows")
    push.desc.set_input("Ids", ids)
    push.desc.set_output("Outputs", gradients)
    push._set_attr("slots", [*push.attr("slots"), 0, 0])


def _saved_rows(file: Path) -> Iterator[list[str]]:
    open_file = gzip.open if file.suffix == ".gz" else open
    with open_file(file, "rt") as lines:
        for line in lines:
            yield line.split()


def _has_adams_state(table: Path, other_columns: int) -> bool:
    rows = (row for file in sorted(table.glob("part-*")) for row in _saved_rows(file))
    return any(len(row) not in (_HEAD, _HEAD + other_columns) for row in itertools.islice(rows, _ROWS_TO_INSPECT))


def _copy_weights(table: Path, target: Path, other_columns: int) -> None:
    start = _HEAD + _ADAM_STATE_OF_FIRST_COLUMN
    adam_lengths = (start, start + 3 * other_columns + 2)  # two moments for each column, and two powers
    target.mkdir()
    for file in table.iterdir():
        open_file = gzip.open if file.suffix == ".gz" else open
        with open_file(target / file.name, "wt") as output:
            for row in _saved_rows(file):
                if len(row) not in adam_lengths:
                    raise distcore.DistcoreError(
                        f"{table} was saved with another width or rule than this job's; "
                        "build the model that was saved, and name its rule in paddle.table_parameters"
                    )
                print(*row[:_HEAD], *row[start : start + other_columns], file=output)
