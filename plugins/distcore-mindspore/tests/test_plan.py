"""What is decided without MindSpore."""

from typing import ClassVar

import pytest

import distcore
from distcore.testing import ParallelConfigSuite, StrategySuite
from distcore_mindspore import MindSporeStrategy


class TestStrategy(StrategySuite):
    name = "mindspore"
    applied_elsewhere: ClassVar = {
        "parallel.model_parallel",  # all three: in the Layout, or by the model's own layers
        "parallel.context_parallel",
        "parallel.expert_parallel",
        "collective_timeout",  # in a variable
        "batch.global_size",  # both: by Engine.batches()
        "batch.micro_size",
        "batch.accumulation",  # the rest: by the Engine, and in the cell that prepare() builds
        "precision",
        "gradient_clipping",
    }
    test_rank_order_matches_the_layout = None  # test_compile.py checks the compiled groups


class TestParallelConfig(ParallelConfigSuite):
    backend = "mindspore"


def job(world, **keys):
    return {
        "backend": "mindspore",
        "resources.procs_per_node": world,
        **{k.replace("__", "."): v for k, v in keys.items()},
    }


def strategy_for(config):
    return distcore.get_strategy(config=config, environment=distcore.get_environment("local", {}))


def summary(config):
    return [(finding.severity, finding.code, finding.key) for finding in distcore.check(config)]


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        (job(1), "stand_alone"),
        (job(4), "data_parallel"),
        (job(4, parallel__model_parallel=2), "semi_auto_parallel"),
        (job(4, parallel__pipeline_stage=2), "semi_auto_parallel"),
        (job(4, parallel__context_parallel=2), "semi_auto_parallel"),
        (job(4, parallel__expert_parallel=2), "semi_auto_parallel"),
        (job(4, parallel__optimizer_shard=True), "semi_auto_parallel"),
        (job(4, mindspore__search_mode="Recursive_Programming"), "auto_parallel"),
        (job(4, parallel__model_parallel=4, mindspore__manual_parallel="yes"), "stand_alone"),
    ],
)
def test_the_degrees_choose_the_preset(config, preset):
    strategy = strategy_for(config)
    assert strategy.plan.strategy == strategy.describe()["parallel_mode"] == preset


@pytest.mark.parametrize(
    ("preset", "own"), [("ddp", {}), ("fsdp", {"parallel__zero_stage": 3}), ("fsdp2", {"parallel__zero_stage": 3})]
)
def test_the_shared_presets_are_mindspores_own_layouts(preset, own):
    assert strategy_for(job(4, strategy=preset)).native == strategy_for(job(4, **own)).native


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
@pytest.mark.parametrize(
    ("keys", "code", "key"),
    [
        ({"strategy": "fsdp"}, "no-engine", "strategy"),
        ({"strategy": "auto_parallel"}, "no-engine", "strategy"),
        ({"parallel__pipeline_stage": 2}, "no-engine", "strategy"),
        ({"mindspore__manual_parallel": True}, "no-engine", "mindspore.manual_parallel"),
        ({"strategy": "data_parallel", "parallel__zero_stage": 1}, "no-engine", "parallel.zero_stage"),
        ({"mindspore__gradients_mean": False}, "unsupported-setting", "mindspore.gradients_mean"),
    ],
)
def test_the_engine_refuses_by_name(keys, code, key):
    with pytest.raises(distcore.ConfigError) as raised:
        strategy_for(job(4, **keys)).engine(object)
    assert [(finding.code, finding.key) for finding in raised.value.findings] == [(code, key)]


def test_collective_timeout_is_refused_on_gpus():
    config = job(2, collective_timeout=60, resources__accelerator="gpu")
    assert summary(config) == [("warning", "unsupported-device", "collective_timeout")]


def test_keywords_of_data_parallel():
    assert strategy_for(job(2)).native == {
        "parallel_mode": "data_parallel",
        "device_num": 2,
        "global_rank": 0,
        "gradients_mean": True,
        "full_batch": False,
        "pipeline_stages": 1,
        "enable_parallel_optimizer": False,
    }


def test_keywords_of_a_sharded_job():
    parallel = {"model_parallel": 2, "pipeline_stage": 2, "zero_stage": 3, "shard_size": 2}
    options = {"dataset_strategy": [["4", 1]], "parallel_optimizer_config": {"parallel_optimizer_threshold": 0}}
    assert strategy_for(job(16, strategy="auto_parallel", parallel=parallel, mindspore=options)).native == {
        "parallel_mode": "auto_parallel",
        "search_mode": "sharding_propagation",
        "device_num": 16,
        "global_rank": 0,
        "gradients_mean": False,
        "full_batch": False,
        "dataset_strategy": ((4, 1),),
        "pipeline_stages": 2,
        "enable_parallel_optimizer": True,
        "parallel_optimizer_config": {
            "optimizer_level": "level3",
            "optimizer_weight_shard_size": 2,
            "parallel_optimizer_threshold": 0,
        },
    }


@pytest.mark.parametrize("world", [4, 12])
def test_degrees_that_exceed_or_do_not_divide_the_devices_are_an_error(world):
    config = job(world, parallel={"data_parallel": 2, "model_parallel": 2, "context_parallel": 2})
    assert summary(config) == [("error", "world-mismatch", "parallel.data_parallel")]


def test_spare_devices_are_a_warning_with_the_degree_that_fills_them():
    (finding,) = distcore.check(job(8, parallel={"data_parallel": 2, "model_parallel": 2}))
    assert (finding.severity, finding.code) == ("warning", "repeated-work")
    assert "repeated 2 times" in finding.message
    assert "set data_parallel to 4" in finding.hint
    assert distcore.check(job(8, parallel={"data_parallel": 4, "model_parallel": 2})) == []


def test_the_parallel_config_judges_a_world_by_itself():
    parallel = strategy_for(job(8, parallel__model_parallel=4)).plan.parallel
    severities = [[finding.severity for finding in parallel.check(world)] for world in (4, 8, 16)]
    assert severities == [["error"], [], ["warning"]]
    with pytest.warns(distcore.DistcoreWarning):
        layout = strategy_for(job(8, parallel={"data_parallel": 2, "model_parallel": 2})).plan.layout
    assert [layout.coordinates(rank)["data"] for rank in range(8)] == [0, 0, 0, 0, 1, 1, 1, 1]


def test_check_accepts_data_parallel_auto():
    parallel = type(strategy_for(job(1)).plan.parallel)(model_parallel=4)
    assert [[finding.severity for finding in parallel.check(world)] for world in (2, 6, 8)] == [
        ["error"],
        ["error"],
        [],
    ]


TENSOR = {"parallel__model_parallel": 2}
SCHEDULER = "mindspore.pipeline_config.pipeline_scheduler"
ZERO_BUBBLE = {"pipeline_interleave": True, "pipeline_scheduler": "zero_bubble_v"}


@pytest.mark.parametrize(
    ("keys", "code", "key"),
    [
        (
            {"parallel": {"pipeline_stage": 4, "micro_batch_num": 2}},
            "too-few-micro-batches",
            "parallel.micro_batch_num",
        ),
        ({"strategy": "data_parallel", **TENSOR}, "preset-conflict", "parallel.model_parallel"),
        ({"strategy": "stand_alone"}, "preset-conflict", "strategy"),
        ({"strategy": "data_parallel", "parallel__zero_stage": 2}, "preset-conflict", "parallel.zero_stage"),
        (
            {"strategy": "data_parallel", "parallel": {"zero_stage": 1, "shard_size": 2}},
            "preset-conflict",
            "parallel.shard_size",
        ),
        (
            {"strategy": "auto_parallel", "mindspore__manual_parallel": True},
            "preset-conflict",
            "mindspore.manual_parallel",
        ),
        ({"mindspore__full_batch": True}, "preset-conflict", "mindspore.full_batch"),
        ({"mindspore__parameter_broadcast": True, **TENSOR}, "preset-conflict", "mindspore.parameter_broadcast"),
        ({"mindspore__dataset_strategy": [[4, 1]], **TENSOR}, "conflicting-keys", "mindspore.dataset_strategy"),
        (
            {"mindspore": {"dataset_strategy": [[2, 1]], "full_batch": True}, **TENSOR},
            "conflicting-keys",
            "mindspore.dataset_strategy",
        ),
        ({SCHEDULER: "gpipe", "parallel__pipeline_stage": 2}, "conflicting-keys", SCHEDULER),
        ({"mindspore__pipeline_config": ZERO_BUBBLE, **TENSOR}, "conflicting-keys", SCHEDULER),
        (
            {"mindspore__pipeline_config": ZERO_BUBBLE, "parallel__pipeline_stage": 2},
            "too-few-micro-batches",
            "parallel.micro_batch_num",
        ),
        ({"parallel": {"zero_stage": 1, "offload": "cpu"}}, "unsupported-setting", "parallel.offload"),
        ({"resources__accelerator": "xpu"}, "unsupported-setting", "resources.accelerator"),
        ({"mindspore__search_mode": "greedy"}, "invalid-value", "mindspore.search_mode"),
        ({"mindspore__gradients_mean": 2}, "invalid-value", "mindspore.gradients_mean"),
    ],
)
def test_refusals(keys, code, key):
    assert summary(job(4, **keys)) == [("error", code, key)]


@pytest.mark.parametrize(
    ("keys", "code", "key"),
    [
        ({"resources__accelerator": "cpu", **TENSOR}, "unsupported-device", "resources.accelerator"),
        ({"mindspore__mode": "pynative", **TENSOR}, "needs-graph-mode", "mindspore.mode"),
        ({"precision": "fp16", "batch__accumulation": 2}, "unsupported-setting", "precision"),
    ],
)
def test_check_foretells_what_is_refused_later(keys, code, key):
    assert summary(job(4, **keys)) == [("warning", code, key)]


def test_collectives_and_prepare_say_that_they_need_setup():
    strategy = strategy_for(job(2))
    for call in (strategy.barrier, lambda: strategy.prepare(None, None), lambda: strategy.auto_parallel(None)):
        with pytest.raises(distcore.LaunchError, match="with strategy"):
            call()


def processes_on(node_rank, config):
    nodes = (
        distcore.Node(address="192.0.2.1", ranks=range(2), ports=(20001,)),
        distcore.Node(address="192.0.2.2", ranks=range(2, 3), ports=(20002,)),
    )
    environment = distcore.ClusterEnvironment(
        global_rank=0, world_size=3, node_rank=node_rank, num_nodes=2, nodes=nodes
    )
    return list(MindSporeStrategy.processes(strategy_for(config).plan, environment))


def test_the_first_node_has_the_scheduler_and_every_process_its_address():
    first = processes_on(0, job(3))
    second = processes_on(1, job(3))
    assert [(process.role, process.rank) for process in first] == [("scheduler", 0), ("worker", 0), ("worker", 1)]
    readings = [distcore.get_environment(environ=process.env) for process in (*first, *second)]
    assert {(reading.main_address, reading.main_port, reading.world_size) for reading in readings} == {
        ("192.0.2.1", 20001, 3)
    }
    assert [(reading.global_rank, reading.device_index) for reading in readings] == [
        (None, None),
        (0, 0),
        (1, 1),
        (2, 0),
    ]
    assert second[0].env["MS_WORKER_IP"] == "192.0.2.2"


def test_the_users_variables_win_over_our_defaults():
    env = {"MS_SCHED_PORT": "9000", "MS_WORKER_IP": "192.0.2.9", "MS_CPU_COMM_OP_TIMEOUT": "5"}
    (worker,) = processes_on(1, job(3, env=env))
    assert env.items() <= worker.env.items()


def test_one_stand_alone_process_gets_no_scheduler(cli, tmp_path):
    (tmp_path / "script.py").write_text("import os; print(os.environ.get('MS_ROLE'))")
    assert cli("run", "--backend", "mindspore", "-n", 1, tmp_path / "script.py").stdout.split()[-1] == "None"
