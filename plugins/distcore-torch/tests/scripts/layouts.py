"""Train in each layout that argv gives as JSON, and measure it against plain PyTorch."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import toy


def held(tensor):
    return 0 if tensor.is_meta else (tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel()


def train(parallel, factory=False, foreach=False, recompute=False, saves=False, **config):
    # The last batch is short, so that some micro-batches are smaller than others, and some are missing.
    batches = [*map(toy.global_batch, range(3)), toy.global_batch(3, rows=7)]
    tests = [toy.global_batch(10 + 2 * number, rows=3 + number) for number in range(3)]
    expected, expected_log = toy.plain(batches)
    sums = torch.tensor([[number.item() for number in toy.loss_fn(expected, batch)] for batch in tests]).sum(0)
    with toy.strategy_for(parallel, **config) as strategy:
        layout = strategy.plan.layout
        rank = strategy.environment.global_rank
        build = partial(toy.seeded, seed=rank)  # only rank 0 draws the reference's weights
        optimizer = partial(toy.make_optimizer, foreach=foreach)
        model = build if factory else build()
        engine = strategy.prepare(model, optimizer, toy.loss_fn, recompute=recompute, **toy.KEYWORDS)
        log = []
        for number, batch in enumerate(batches):
            log += [engine.step(toy.share(strategy, batch)), engine.grad_norm]
            if saves:  # on a GPU, each save after the first reuses the pinned memory
                folder = Path(sys.argv[1], f"stage-{strategy.plan.parallel.zero_stage}")
                engine.save(folder, wait=False)
                engine.load(folder)
            if number == 1:
                calls = engine.model.blocks[1].calls
                engine.evaluate([toy.global_batch(9)])
        # The first data rank has two batches, the second has one, and any others have none.
        is_alone = layout.size("data") == 1
        evaluation = engine.evaluate(tests if is_alone else [tests[:2], tests[2:], [], []][strategy.data_rank])
        state = engine.full_state()
        moments = [state["exp_avg"] for state in engine.optimizer.state.values()]
        return {
            "distance": toy.distance(state, expected) if strategy.is_main else len(state),
            "log": [log, expected_log],
            "evaluation": [evaluation, (sums[0] / sums[1]).item()],
            "default_backend": dist.get_backend(),
            "host_backend": dist.get_backend(strategy.host_group()),
            "steps": engine.steps,
            "calls": calls,
            "is_tied": engine.model.head.weight is engine.model.embed.weight,
            "is_training": engine.model.training,
            "up": held(engine.model.blocks[0].up.weight),
            "moments": sum(map(held, moments)) / sum(p.numel() for p in expected.parameters() if p.requires_grad),
            "groups": {
                axis: [
                    dist.get_process_group_ranks(strategy.native.get_group(axis)),
                    next(group for group in layout.groups(axis) if rank in group),
                ]
                for axis in (*layout.axes, "data")
            },
        }


toy.report({name: partial(train, **case) for name, case in json.loads(sys.argv[2]).items()})
