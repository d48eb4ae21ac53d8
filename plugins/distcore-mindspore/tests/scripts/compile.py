"""compile.py CASES OUT: compile a training step for each config as one simulated rank, and note what came of it."""

import json
import re
import sys
import traceback
from pathlib import Path

import mindspore
import numpy as np
from mindspore import nn, ops

import distcore

COLLECTIVE = r"= (?:PrimFunc_)?(AllReduce|AllGather|ReduceScatter|Send|Receive)\(.*"


class Block(nn.Cell):
    def __init__(self, layout, annotate):
        super().__init__()
        self.up = mindspore.Parameter(np.ones((32, 64), np.float32))
        self.down = mindspore.Parameter(np.ones((64, 32), np.float32))
        self.widen = ops.MatMul()
        self.activate = ops.ReLU()
        self.narrow = ops.MatMul()
        if annotate != "none":
            self.widen.shard((layout("data", "None"), layout("None", "model")))
        if annotate == "all":
            self.activate.shard((layout("data", "model"),))
            self.narrow.shard((layout("data", "model"), layout("model", "None")))

    def construct(self, x):
        return self.narrow(self.activate(self.widen(x, self.up)), self.down)


class Network(nn.Cell):
    @mindspore.lazy_inline
    def __init__(self, layout, annotate):
        super().__init__()
        self.first = Block(layout, annotate)
        self.second = Block(layout, annotate)

    def construct(self, x, y):
        return ((self.second(self.first(x)) - y) ** 2).mean()


def collectives(graph):
    """Each communication operator with the ranks of its group, or the one rank at its other end."""
    for match in re.finditer(COLLECTIVE, graph):
        peer = re.search(r"(?:dest|src)_global_rank: \D*(?:I64\()?(\d+)", match[0].replace("I64", ""))
        group = peer or re.search(r'(?:group_rank_ids|group_ranks|rank_list): [("]([\d, -]+)', match[0])
        yield match[1], [int(rank) for rank in re.findall(r"\d+", group[1])] if group else None


def compile_step(folder, config, annotate="all", new_api=False):
    mindspore.set_context(save_graphs=1, save_graphs_path=str(folder))
    with distcore.get_strategy("mindspore", config) as strategy:
        network = Network(strategy.layout, annotate)
        if strategy.plan.parallel.pipeline_stage > 1:
            network.first.pipeline_stage = 0
            network.second.pipeline_stage = 1
        step, _ = strategy.prepare(network, nn.Adam(network.trainable_params()))
        if new_api:
            step = strategy.auto_parallel(step)
            mindspore.reset_auto_parallel_context()  # so that only the wrapper's settings can take effect
        batch = mindspore.Tensor(np.ones((16, 32), np.float32))
        step.compile(batch, batch)
    graph = sorted(folder.rglob("*validate*.ir"))[-1].read_text()
    return {
        "slices": {p.name: list(p.shape) for p in step.get_parameters() if p.name in step.parameter_layout_dict},
        "collectives": list(collectives(graph)),
        "dtypes": sorted(set(re.findall(r"Tensor\[(B?Float\d+)\]", graph))),
    }


cases = json.loads(sys.argv[1])
out = Path(sys.argv[2])
results = {}
for name, case in cases.items():
    try:
        results[name] = compile_step(out / name, **case)
    except Exception:
        results[name] = {"error": traceback.format_exc()}
(out / "results.json").write_text(json.dumps(results))
