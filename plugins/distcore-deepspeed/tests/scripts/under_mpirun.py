"""Train a step, first as launched, and then as if each rank saw only its own device."""

import torch

import distcore

for index in (None, 0):
    strategy = distcore.get_strategy("deepspeed", {"strategy": "deepspeed_stage_3"})
    vars(strategy)["device"] = torch.device("cpu", index)
    with strategy:
        model = torch.nn.Linear(2, 1)
        engine = strategy.engine(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), lambda m, x: m(x).mean())
        engine.step(torch.ones(2, 2))
        print("devices", strategy.all_gather(engine.native.local_rank), flush=True)
