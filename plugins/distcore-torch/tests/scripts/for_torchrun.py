"""A script that knows nothing of distcore. It reports what its launcher gave it, and what it trained."""

import json
import os
import random
import sys
import time

import numpy
import torch
import torch.distributed as dist

result = {
    "variables": dict(os.environ),
    "threads": torch.get_num_threads(),
    "draws": [torch.rand(1).item(), numpy.random.rand(), random.random()],
    "parallel_sum": (torch.ones(256, 256) @ torch.ones(256, 256)).exp2().clamp(max=1).sum().item(),
}
dist.init_process_group("gloo")
result |= {"is_launched": dist.is_torchelastic_launched(), "debug": dist.get_debug_level().name}
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
model(torch.randn(8, 4)).square().mean().backward()
result["gradient"] = model.module.weight.grad.tolist()
with open(os.path.join(sys.argv[1], f"{dist.get_rank()}.json"), "w") as file:
    json.dump(result, file)
dist.destroy_process_group()
time.sleep(0.3)  # torch aborts, under any launcher, if gloo's threads are still busy when Python finalises
