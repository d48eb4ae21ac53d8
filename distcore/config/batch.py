"""The batch sizes, related by global_size = micro_size x micro_batch_num x accumulation x data_parallel."""

from __future__ import annotations

import math

from distcore.config.section import Key, Section
from distcore.config.values import BOOLEAN, POSITIVE_OR_UNSET
from distcore.errors import ConfigError
from distcore.findings import Finding


class BatchConfig(Section):
    """The ``batch`` section. In a Plan it is solved, and a term that stays unknown is None."""

    _prefix = "batch."

    global_size = Key[int | None](POSITIVE_OR_UNSET, None, "Samples in one optimizer step, over all ranks.")
    micro_size = Key[int | None](POSITIVE_OR_UNSET, None, "Samples in one forward pass on one rank.")
    accumulation = Key[int | None](POSITIVE_OR_UNSET, None, "Passes whose gradients add up to one step.")
    reseed = Key[bool](BOOLEAN, True, "Give each micro-batch random numbers of its own, the same on any rank.")

    def steps_for(self, samples: int) -> int:
        """The steps of one epoch, for a learning rate schedule. A short last batch counts as one.

        Args:
            samples: The size of the dataset.
        """
        if self.global_size is None:
            raise ConfigError.of(
                "batch.global_size", "the batch size is unknown", "set batch.global_size in the config"
            )
        return math.ceil(samples / self.global_size)


def implied_data_parallel(batch: BatchConfig, micro_batch_num: int) -> int | None:
    """The data-parallel degree that all three batch terms imply, if that is a whole number."""
    if not (batch.global_size and batch.micro_size and batch.accumulation):
        return None
    degree, remainder = divmod(batch.global_size, batch.micro_size * micro_batch_num * batch.accumulation)
    return None if remainder else degree


def solve_batch(batch: BatchConfig, micro_batch_num: int, data_parallel: int) -> tuple[BatchConfig, list[Finding]]:
    """Fill in the missing term. If several are missing, accumulation is 1."""
    total = batch.global_size
    micro = batch.micro_size
    accumulation = batch.accumulation
    if not (total and micro):
        accumulation = accumulation or 1
    step = (micro or 1) * micro_batch_num * (accumulation or 1) * data_parallel
    if total is None:
        total = step if micro else None
    elif total % step or (micro and accumulation and total != step):
        terms = {
            "micro_size": micro,
            "micro_batch_num": micro_batch_num,
            "accumulation": accumulation,
            "data_parallel": data_parallel,
        }
        return batch, [_mismatch(total, terms)]
    else:
        micro = micro or total // step
        accumulation = accumulation or total // step
    solved = {"global_size": total, "micro_size": micro, "accumulation": accumulation}
    return BatchConfig._parse(batch.to_dict() | solved)


def nearest_multiples(value: int, step: int) -> str:
    below = value // step * step
    return " or ".join(str(multiple) for multiple in (below, below + step) if multiple)


def _mismatch(total: int, terms: dict[str, int | None]) -> Finding:
    step = math.prod(value or 1 for value in terms.values())
    equation = " x ".join(f"{name} ({value or '?'})" for name, value in terms.items())
    if None in terms.values():
        message = f"global_size ({total}) = {equation} has no whole solution: {total} is not a multiple of {step}"
        hint = f"set global_size to {nearest_multiples(total, step)}"
    else:
        message = f"global_size ({total}) is not {equation} = {step}"
        hint = f"set global_size to {step}"
        for name in ("accumulation", "micro_size"):
            others = step // (terms[name] or 1)
            if total % others == 0:
                hint += f", or {name} to {total // others}"
    return Finding.error("batch-mismatch", "batch.global_size", message, hint)
