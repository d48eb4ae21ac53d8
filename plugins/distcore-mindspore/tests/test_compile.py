"""The sharded modes, compiled by MindSpore for one of 8 simulated GPUs. Nothing is executed."""

import json
import os
import subprocess
import sys

import pytest
from simulated_gpus import eight_gpus

import distcore

pytestmark = pytest.mark.framework
WORLD = list(range(8))
TENSOR = {"model_parallel": 4}
PIPELINE = {"model_parallel": 2, "pipeline_stage": 2}


def case(parallel, top=None, options=None, **keywords):
    options = {"mode": "graph", "parallel_optimizer_config": {"parallel_optimizer_threshold": 0}, **(options or {})}
    config = {"parallel": parallel, "resources": {"accelerator": "gpu"}, "mindspore": options, **(top or {})}
    return {"config": config, **keywords}


CASES = {
    "tensor": case(TENSOR),
    "optimizer": case({**TENSOR, "zero_stage": 1}),
    "part of the optimizer": case({"model_parallel": 2, "zero_stage": 3, "shard_size": 2}),
    "pipeline": case(PIPELINE),
    "repeated": case({"data_parallel": 2, "model_parallel": 2}),
    "new api": case({**PIPELINE, "zero_stage": 1}, new_api=True),
    "propagated": case(TENSOR, {"strategy": "auto_parallel"}, annotate="first"),
    "searched": case(TENSOR, options={"search_mode": "recursive_programming"}, annotate="none"),
    "bf16 and clipping": case(PIPELINE, {"precision": "bf16", "gradient_clipping": 1}),
    "fp16": case(TENSOR, {"precision": "fp16"}),
    "accumulated": case(TENSOR, {"batch": {"accumulation": 2}}),
}
#: Rank 5 is in the last stage, and rank 2 in the first.
CASES_OF_RANK = {5: CASES, 2: {"pipeline": CASES["pipeline"]}}


@pytest.fixture(scope="module")
def compiled(scripts, require_programs, tmp_path_factory):
    require_programs("gcc", "nm", "readelf")
    simulation = eight_gpus(sys.executable, tmp_path_factory.mktemp("cuda"))
    results = {}
    for rank, cases in CASES_OF_RANK.items():
        out = tmp_path_factory.mktemp("graphs")
        environ = simulation | {"RANK_ID": str(rank), "GLOG_v": "3"}
        command = [sys.executable, scripts / "compile.py", json.dumps(cases), out]
        subprocess.run(command, env={**os.environ, **environ}, cwd=out, check=True, timeout=500)
        results[rank] = json.loads((out / "results.json").read_text())
    return lambda name, rank=5: Compiled(name, rank, results[rank][name])


class Compiled:
    def __init__(self, name, rank, result):
        assert "error" not in result, result["error"]
        self.rank = rank
        self.slices = result["slices"]
        self.dtypes = result["dtypes"]
        self.collectives = result["collectives"]
        environment = distcore.get_environment(environ={"RANK": str(rank), "WORLD_SIZE": "8"})
        self.layout = distcore.get_strategy("mindspore", CASES[name]["config"], environment=environment).plan.layout

    def groups_of(self, operator):
        """What MindSpore compiled."""
        return {tuple(ranks) for name, ranks in self.collectives if name == operator}

    def group(self, axis):
        """What distcore's layout says."""
        return next(tuple(ranks) for ranks in self.layout.groups(axis) if self.rank in ranks)

    def stage(self):
        stage = self.layout.coordinates(self.rank)["pipeline"]
        return tuple(rank for rank in WORLD if self.layout.coordinates(rank)["pipeline"] == stage)


def test_data_and_tensor_parallel(compiled):
    step = compiled("tensor")
    assert (step.slices["first.up"], step.slices["first.down"]) == ([32, 64 // 4], [64 // 4, 32])
    assert step.groups_of("AllReduce") == {step.group("model"), step.group("data"), step.stage()}
    assert (step.group("model"), step.group("data")) == ((4, 5, 6, 7), (1, 5))


def test_optimizer_sharding(compiled):
    step = compiled("optimizer")
    assert step.slices["first.up"] == step.slices["moment1.first.up"] == [32 // 2, 64 // 4]
    assert step.groups_of("AllGather") == step.groups_of("ReduceScatter") == {step.group("shard")}


def test_optimizer_sharding_within_smaller_groups(compiled):
    step = compiled("part of the optimizer")
    assert step.slices["moment1.first.up"] == [32 // 2, 64 // 2]
    assert step.groups_of("AllGather") == {step.group("shard")}
    assert step.groups_of("AllReduce") == {step.group("model"), step.group("replicate"), step.stage()}


@pytest.mark.parametrize(("rank", "own", "absent"), [(2, "first", "second"), (5, "second", "first")])
def test_pipeline(compiled, rank, own, absent):
    step = compiled("pipeline", rank)
    assert step.slices[f"{own}.up"] == [32, 64 // 2]
    assert f"{absent}.up" not in step.slices
    assert step.groups_of("AllReduce") - {step.stage()} == {step.group("model"), step.group("data")}
    for operator in ("Send", "Receive"):
        ends = [{rank, *ranks} for name, ranks in step.collectives if name == operator]
        assert ends == [set(step.group("pipeline"))] * 2, "one for each micro-batch"


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
def test_spare_ranks_repeat_their_neighbours(compiled):
    step = compiled("repeated")
    assert step.group("model") == (5, 7)
    assert step.group("model") in step.groups_of("AllReduce")


def test_the_new_api_gets_the_same_layout(compiled):
    step = compiled("new api")
    assert step.slices["second.up"] == [32 // 2, 64 // 2]
    assert "first.up" not in step.slices
    assert step.groups_of("AllGather") == {step.group("shard")}
    assert step.group("model") in step.groups_of("AllReduce")


def test_auto_mode_spreads_one_annotation(compiled):
    assert compiled("propagated").slices == compiled("tensor").slices


def test_auto_mode_splits_a_model_with_no_annotation(compiled):
    step = compiled("searched")
    assert step.slices["first.up"] != [32, 64]
    assert step.groups_of("AllReduce")


def test_precision_reaches_the_graph(compiled):
    assert compiled("tensor").dtypes == ["Float32"]
    assert compiled("bf16 and clipping").dtypes == ["BFloat16", "Float32"]
    assert compiled("fp16").dtypes == ["Float16", "Float32"]


def test_clipping_adds_up_the_norm_across_stages(compiled):
    step = compiled("bf16 and clipping")
    assert step.groups_of("AllReduce") - compiled("pipeline").groups_of("AllReduce") == {step.group("pipeline")}


def test_accumulation_keeps_sliced_sums(compiled):
    assert compiled("accumulated").slices["accu_grads.first.up"] == [32, 64 // 4]
