"""Turn a job into one process that runs the same micro-batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distcore import api
from distcore.cluster.builtin import RankVariables
from distcore.cluster.environment import ClusterEnvironment
from distcore.findings import errors_in
from distcore.plan.resolved import Plan
from distcore.resolve.planning import Resolution

_LAYOUT_KEYS = ("strategy", "parallel", "resources")


def stand_in_for(world_size: int) -> None:
    """Have ``get_strategy`` give this process the work of that many ranks, also where the script brings its config."""
    examine = api.examine
    job = RankVariables(global_rank=0, world_size=world_size, local_rank=0, local_world_size=world_size, num_nodes=1)

    def examine_for_one_process(
        inputs: Sequence[Any], flags: Mapping[str, object], launched: ClusterEnvironment | None = None
    ) -> Resolution:
        result = examine(inputs, flags, job)
        if result.plan is None or errors_in(result.findings):
            return result
        for config in _configs(result.plan):
            result = examine([config], {}, launched)
            if not errors_in(result.findings):
                break
        return result

    api.examine = examine_for_one_process  # type: ignore[assignment]


def _configs(plan: Plan) -> Iterator[dict[str, Any]]:
    """The plainest config comes first. A backend's own section may make sense only with the job's sharding."""
    given = plan.config.to_dict()
    passes = plan.parallel.data_parallel * plan.parallel.micro_batch_num * (plan.batch.accumulation or 1)
    # Whether micro_size is set decides how a short batch is divided, so it stays as the job has it.
    sizes = {"global_size": plan.batch.global_size, "accumulation": passes}
    plain = {key: value for key, value in given.items() if key not in _LAYOUT_KEYS}
    plain["batch"] = given.get("batch", {}) | sizes
    plain["resources"] = {"accelerator": plan.resources.accelerator}
    yield plain
    sharding = {"zero_stage": plan.parallel.zero_stage, "offload": plan.parallel.offload}
    yield plain | {"parallel": sharding}
    yield plain | {"parallel": sharding, "strategy": plan.strategy}
    yield {key: value for key, value in plain.items() if key not in plan.config.sections}
