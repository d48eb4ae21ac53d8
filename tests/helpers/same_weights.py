"""A job that draws random numbers everywhere must end with the same weights on 1, 2 and 4 data ranks.

Usage: distcore run -n N same_weights.py ADAPTER FOLDER CONFIG...

The adapter has ``seed``, ``make_model``, ``make_optimizer``, ``loss_fn``, and ``weights_of`` for the trainable ones.
"""

import importlib
import json
import random
import shutil
import sys
import warnings
from pathlib import Path

import distcore

BATCH = {"global_size": 16, "micro_size": 4}
#: The last batch of an epoch leaves some of four ranks without a sample.
SAMPLES = 40
STOPPED_AT = 2


class Augmented:
    def __init__(self):
        import numpy as np  # the tests are also collected where it is not installed

        self.rows = np.random.default_rng(0).normal(size=(SAMPLES, 6)).astype("float32")

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        import numpy as np

        row = self.rows[index]
        return row[:4] * random.uniform(0.5, 1.5) + np.random.normal(size=4).astype("float32") / 10, row[4:]


def run_job(adapter, folder, number, config):
    """Four ranks also stop early, and the others go on from that stop."""
    warnings.filterwarnings("ignore", ".*micro-batch")
    with distcore.get_strategy(config={**config, "batch": BATCH}) as strategy:
        ranks = strategy.plan.world_size

        def train(seed=0, **options):
            adapter.seed(seed)
            engine = strategy.engine(adapter.make_model, adapter.make_optimizer, adapter.loss_fn)
            for _ in engine.train(Augmented(), epochs=2, progress=False, **options):
                pass
            return {str(place): weight.tolist() for place, weight in enumerate(adapter.weights_of(engine.model))}

        results = {"unbroken": train(num_workers=2 if ranks == 2 else 0)}
        stopped = folder / f"stopped-{number}"
        if ranks == 4:
            results["stopped"] = train(steps=STOPPED_AT, checkpoints=stopped)
        else:
            copy = folder / f"resumed-{number}-on-{ranks}"
            if strategy.is_main:
                shutil.copytree(stopped, copy)
            strategy.barrier()
            results["resumed"] = train(seed=1, checkpoints=copy)
        if strategy.is_main:
            (folder / f"{number}-on-{ranks}.json").write_text(json.dumps(results))


def check(cli, backend, adapter, folder, configs):
    from distcore.testing import weight_difference

    for ranks in (4, 2, 1):
        flags = ("-n", ranks, "--backend", backend, "--preload", backend)
        texts = [json.dumps({"backend": backend, **config}) for config in configs]
        cli("run", *flags, __file__, adapter, folder, *texts, cwd=folder, timeout=500)
    for number, config in enumerate(configs):
        on_4, on_2, on_1 = (json.loads((folder / f"{number}-on-{ranks}.json").read_text()) for ranks in (4, 2, 1))
        expected = on_1["unbroken"]
        assert weight_difference(on_4["stopped"], expected) > 1e-2, "the steps after the stop have done nothing"
        differences = {
            "on 4": weight_difference(on_4["unbroken"], expected),
            "on 2, with workers": weight_difference(on_2["unbroken"], expected),
            "resumed on 2": weight_difference(on_2["resumed"], expected),
            "resumed on 1": weight_difference(on_1["resumed"], expected),
        }
        assert max(differences.values()) < 1e-6, (config, differences)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    sys.path.append(str(file.parent))  # MindSpore's compiler imports a model's module by its name
    functions = importlib.import_module(file.stem)
    for place, text in enumerate(sys.argv[3:]):
        run_job(functions, Path(sys.argv[2]), place, json.loads(text))
