"""Four ranks, dealt out in turn to a node of three and a node of one. They are forks, which share the imports."""

import multiprocessing
import os
import sys
from functools import partial

import torch._dynamo  # noqa: F401
import toy
from cases import SPLIT, fit

import distcore

#: For each rank, its node, its local rank and its node's size.
PLACES = [(0, 0, 3), (1, 0, 1), (0, 1, 3), (0, 2, 3)]
SHARED = {"WORLD_SIZE": 4, "GROUP_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": distcore.free_port()}
CASES = {
    "ddp": fit,
    "deepspeed": partial(fit, "deepspeed_stage_2"),
    "fsdp2 and tensor parallel": partial(fit, "fsdp2", **SPLIT, gradient_clipping=0.5),
}


def run_rank(rank, node, local_rank, size):
    variables = SHARED | {"RANK": rank, "GROUP_RANK": node, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in variables.items()})
    toy.run_cases(CASES)


context = multiprocessing.get_context("fork")
ranks = [context.Process(target=run_rank, args=(rank, *place), daemon=True) for rank, place in enumerate(PLACES)]
for process in ranks:
    process.start()
for process in ranks:
    process.join(timeout=120)
sys.exit(any(process.exitcode != 0 for process in ranks))
