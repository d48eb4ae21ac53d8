"""Write the checkpoints in version_2.tar.xz. Run it on two ranks, with the packages of commit ce69eab on PYTHONPATH.

Each is saved after two of an epoch's four steps. order.json has the samples of each step, as that release chose them.
"""

import json
import sys
from pathlib import Path

import model as toy

import distcore

LAYOUTS = {
    "stage-0": {"zero_stage": 0},
    "stage-2": {"zero_stage": 2},
    "stage-3": {"zero_stage": 3},
    "pipeline": {"zero_stage": 1, "pipeline_stage": 2},
}

folder = Path(sys.argv[1])
with distcore.get_strategy("deepspeed", {}):
    for name, parallel in LAYOUTS.items():
        batch = {"global_size": toy.ROWS, "accumulation": 2}
        config = {"gradient_clipping": toy.CLIP, "batch": batch, "parallel": parallel}
        with distcore.get_strategy("deepspeed", config) as strategy:
            engine = strategy.engine(toy.seeded(), toy.adam, toy.loss_fn, stages=toy.Model.layers)
            order = []
            for samples in engine.batches(toy.DATASET, seed=5):
                engine.step(samples)
                shares = strategy.all_gather(samples["index"].tolist())
                order.append(sorted({index for share in shares for index in share}))
                if engine.steps == 2:
                    engine.save(folder / name, extra={"plan": strategy.plan})
            if strategy.is_main:
                (folder / "order.json").write_text(json.dumps(order))
