"""A user's static program, as it is before fleet rewrites it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.static import Variable

import distcore
from distcore_paddle.options import PaddleOptions
from distcore_paddle.parameter_server.tables import read_tables

LOOKUPS = ("lookup_table", "lookup_table_v2")
#: The operators of the initializers from which fleet can take a table's initial range.
_DRAWS = ("uniform_random", "gaussian_random", "truncated_gaussian_random", "fill_constant")


class Model:
    """The program of a loss, with its inputs and the embeddings that servers will hold."""

    def __init__(self, loss: Variable) -> None:
        if not isinstance(loss, Variable) or not hasattr(loss.block, "program"):
            raise TypeError("minimize() takes the loss of a static program; build the model inside `with strategy:`")
        self.loss = loss
        self.program: paddle.static.Program = loss.block.program
        self.startup = paddle.static.default_startup_program()
        self.inputs = [variable for variable in self.program.list_vars() if variable.is_data]
        self.lookups = [
            op for op in self.program.global_block().ops if op.type in LOOKUPS and op.attr("remote_prefetch")
        ]
        #: For each embedding that the servers hold, whether its ids are unbounded, as those of sparse_embedding are.
        self.tables: dict[str, bool] = {op.input("W")[0]: op.attr("is_distributed") for op in self.lookups}

    def check(
        self, mode: str, options: PaddleOptions, optimizer: paddle.optimizer.Optimizer
    ) -> Iterator[distcore.Finding]:
        """Find what Paddle would ignore, or crash on without naming the cause."""
        named = {
            "table_parameters": read_tables(options.table_parameters)[0],
            "local_sparse": options.local_sparse,
            "remote_sparse": options.remote_sparse,
        }
        for key, names in named.items():
            for name in names:
                if name in self.tables:
                    continue
                message = f"the model has no sparse embedding {name!r}"
                hint = distcore.did_you_mean(name, self.tables)
                yield distcore.Finding.error("unknown-table", f"paddle.{key}", message, hint)
        if options.local_sparse or options.remote_sparse:
            yield from self._check_split(mode, options.local_sparse, options.remote_sparse)
        if mode == "geo" and any(self.tables.get(name) for name in options.local_sparse or self.tables):
            message = "geo keeps a copy of each embedding on every trainer, which sparse_embedding has no room for"
            hint = "use paddle.static.nn.embedding(..., is_sparse=True), or the strategy async"
            yield distcore.Finding.error("unsupported-model", "strategy", message, hint)
        if mode != "geo" and type(optimizer) not in (paddle.optimizer.SGD, paddle.optimizer.Adam):
            message = f"Paddle's servers apply SGD or Adam, not {type(optimizer).__name__}"
            yield distcore.Finding.error("unsupported-model", "strategy", message, "use one of those, or geo")
        if mode != "geo" and not (mode == "sync" and type(optimizer) is paddle.optimizer.SGD):
            yield from self._check_initializers(read_tables(options.table_parameters)[0])

    def _check_initializers(self, settings: Mapping[str, Mapping[str, Any]]) -> Iterator[distcore.Finding]:
        """Check that the servers can draw each table's first values, unless its settings choose a rule that does."""
        drawn = {op.output_arg_names[0] for op in self.startup.global_block().ops if op.type in _DRAWS}
        for name in self.tables:
            if name not in drawn and not any("_sgd_param" in key for key in settings.get(name, ())):
                message = f"the servers draw the rows of {name!r} themselves, and cannot follow its initializer"
                hint = "use Uniform or Normal; or, to start from given values, geo, or sync with SGD"
                yield distcore.Finding.error("unsupported-model", "strategy", message, hint)

    def _check_split(self, mode: str, local: Sequence[str], remote: Sequence[str]) -> Iterator[distcore.Finding]:
        """Check that local_sparse and remote_sparse divide the embeddings between them, in geo.

        Given any other split, Paddle crashes, or leaves some of the model untrained or unsaved.
        """
        key = "paddle.local_sparse" if local else "paddle.remote_sparse"
        if mode != "geo":
            message = f"in {mode} the servers hold every embedding"
            hint = "remove local_sparse and remote_sparse, or use geo"
            yield distcore.Finding.error("unsupported-model", key, message, hint)
        elif not (local and remote) or sorted([*local, *remote]) != sorted(self.tables):
            message = f"local_sparse and remote_sparse must together name the embeddings {', '.join(self.tables)}"
            hint = "name each embedding once, with at least one in each list; or remove both lists"
            yield distcore.Finding.error("unsupported-model", key, message, hint)
