"""Write the checkpoints in version_1.tar.xz. Run it on two ranks, with the packages of commit b3b8c6c on PYTHONPATH."""

import json
import sys
from pathlib import Path

import model as toy

import distcore

folder = Path(sys.argv[1])
layouts = json.loads(sys.argv[2])
with distcore.get_strategy("deepspeed", {}):
    for name, layout in layouts.items():
        config = {"gradient_clipping": toy.CLIP, "batch": {"global_size": toy.ROWS, "accumulation": 2}, **layout}
        with distcore.get_strategy("deepspeed", config) as strategy:
            engine = strategy.prepare(toy.seeded(), toy.adam, toy.loss_fn, stages=toy.Model.layers)
            ranks = strategy.plan.parallel.data_parallel
            for batch in toy.BATCHES[:2]:
                engine.step({key: value[strategy.data_rank :: ranks] for key, value in batch.items()})
            engine.save(folder / name, extra={"position": 2})
