"""setup() and teardown() against MindSpore's real context, in this process."""

import os
import socket
import warnings

import pytest

import distcore

pytestmark = pytest.mark.framework
SHARDED = {"parallel": {"model_parallel": 2, "pipeline_stage": 2}}


@pytest.fixture
def ms():
    import mindspore

    yield mindspore
    mindspore.reset_auto_parallel_context()


def strategy_for(config, world=1, **variables):
    environ = {"RANK": "0", "WORLD_SIZE": str(world), **variables} if world > 1 else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", distcore.DistcoreWarning)
        return distcore.get_strategy("mindspore", config, environment=distcore.get_environment(environ=environ))


def refusals(strategy):
    before = dict(os.environ)
    with pytest.raises(distcore.ConfigError) as raised:
        strategy.setup()
    assert dict(os.environ) == before
    return {(finding.code, finding.key) for finding in raised.value.findings}


def test_setup_applies_the_context_and_teardown_restores_it(ms):
    from mindspore.parallel._auto_parallel_context import auto_parallel_context

    own = {
        "gradients_mean": True,
        "dataset_strategy": ((2, 1), (2,)),
        "search_mode": "dynamic_programming",
        "strategy_ckpt_config": {"load_file": "in.ckpt", "save_file": "", "only_trainable_params": False},
        "all_reduce_fusion_config": [3, 9],
    }
    ms.set_auto_parallel_context(
        **own,
        pipeline_config={"pipeline_interleave": True, "pipeline_scheduler": "gpipe"},
        parallel_optimizer_config={"parallel_optimizer_threshold": 7, "optimizer_level": "level3"},
    )
    keys = [*own, "pipeline_scheduler", "loss_repeated_mean", "full_batch", "parallel_mode", "comm_fusion"]
    before = [ms.get_auto_parallel_context(key) for key in keys]
    strategy = strategy_for({"mindspore": {"mode": "graph", "loss_repeated_mean": False}})
    with strategy:
        assert ms.get_context("mode") == ms.GRAPH_MODE
        assert {key: ms.get_auto_parallel_context(key) for key in strategy.native} == strategy.native
        assert strategy.all_gather("alone") == ["alone"]
    assert ms.get_context("mode") == ms.PYNATIVE_MODE
    assert [ms.get_auto_parallel_context(key) for key in keys] == before
    assert auto_parallel_context().get_parallel_optimizer_threshold() == 7
    assert auto_parallel_context()._context_handle.get_zero3()


def test_mindspore_accepts_every_option(ms, tmp_path, monkeypatch):
    from distcore_mindspore.options import ContextOptions

    monkeypatch.setenv("RUN_FOLDER", str(tmp_path))
    options = {
        "search_mode": "recursive_programming",
        "full_batch": False,
        "dataset_strategy": [[4, 1], [4]],
        "pipeline_config": {"pipeline_interleave": True, "pipeline_scheduler": "seqpipe"},
        "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
        "strategy_ckpt_config": {"save_file": "${env:RUN_FOLDER}/layouts.ckpt"},
        "parameter_broadcast": False,
    }
    options = dict.fromkeys(ContextOptions.model_fields, True) | options
    parallel = {**SHARDED["parallel"], "zero_stage": 2, "shard_size": 2}
    ms.set_auto_parallel_context(**strategy_for({"parallel": parallel, "mindspore": options}, 16).native)
    expected = {
        "parallel_mode": "auto_parallel",
        "device_num": 16,
        "pipeline_stages": 2,
        "pipeline_scheduler": "seqpipe",
    }
    expected |= {"optimizer_weight_shard_size": 2, "dataset_strategy": [[4, 1], [4]]}
    assert {key: ms.get_auto_parallel_context(key) for key in expected} == expected
    assert ms.get_auto_parallel_context("strategy_ckpt_config")["save_file"] == f"{tmp_path}/layouts.ckpt"


def test_mindspore_accepts_every_mindformers_file(ms, test_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (test_data / "configs/mindformers").iterdir():
        strategy = strategy_for(path)
        ms.reset_auto_parallel_context()
        ms.set_auto_parallel_context(**strategy.native)
        assert ms.get_auto_parallel_context("device_num") == strategy.plan.world_size


@pytest.mark.parametrize("preset", ["semi_auto_parallel", "auto_parallel"])
def test_sharded_modes_are_refused_on_a_cpu_and_in_pynative(ms, preset):
    on_cpu = ("unsupported-device", "resources.accelerator")
    assert refusals(strategy_for({**SHARDED, "strategy": preset}, 4)) == {
        on_cpu,
        ("needs-graph-mode", "mindspore.mode"),
    }
    assert refusals(strategy_for({**SHARDED, "strategy": preset, "mindspore": {"mode": "graph"}}, 4)) == {on_cpu}
    assert ms.get_context("mode") == ms.PYNATIVE_MODE


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"strategy": "data_parallel", "parallel": {"zero_stage": 1}}, "parallel.zero_stage"),
        ({"precision": "bf16"}, "precision"),
        ({"resources": {"accelerator": "npu"}}, "resources.accelerator"),
    ],
)
def test_what_this_device_cannot_do_is_refused(ms, config, key):
    assert refusals(strategy_for(config, 2)) == {("unsupported-device", key)}
    assert ms.get_context("device_target") == "CPU"


def test_another_pipeline_count_in_the_context_is_an_error(ms):
    ms.set_auto_parallel_context(pipeline_stages=4)
    assert refusals(strategy_for({})) == {("context-conflict", "parallel.pipeline_stage")}
    assert ms.get_auto_parallel_context("pipeline_stages") == 4


def test_another_optimizer_shard_setting_in_the_context_is_a_warning(ms):
    ms.set_auto_parallel_context(enable_parallel_optimizer=True)
    with pytest.warns(distcore.DistcoreWarning, match="replaces enable_parallel_optimizer=True"), strategy_for({}):
        assert not ms.get_auto_parallel_context("enable_parallel_optimizer")
    assert ms.get_auto_parallel_context("enable_parallel_optimizer")


def test_numpy_2_is_warned_of(ms, monkeypatch):
    monkeypatch.setattr("numpy.__version__", "2.4.6")
    with pytest.warns(distcore.DistcoreWarning, match="numpy<2"), strategy_for({}):
        pass


def test_auto_parallel_refuses_a_mode_that_it_lacks(ms):
    with strategy_for({}) as strategy, pytest.raises(distcore.ConfigError, match="has no stand_alone mode"):
        strategy.auto_parallel(ms.nn.Identity())


def test_a_batch_that_does_not_split_into_its_micro_batches_is_an_error(ms):
    network = ms.nn.Dense(2, 1)
    with strategy_for({"batch": {"accumulation": 2}}) as strategy:
        step, _ = strategy.prepare(ms.nn.WithLossCell(network, ms.nn.MSELoss()), ms.nn.SGD(network.trainable_params()))
        with pytest.raises(ValueError, match="a batch of 3 does not split into 2"):
            step(ms.ops.ones((3, 2)), ms.ops.ones((3, 1)))


def test_a_port_in_use_is_named_with_the_way_round(ms):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        with pytest.raises(distcore.LaunchError, match=f"127.0.0.1:{port}.*MS_SCHED_PORT"):
            strategy_for({}, 2, MASTER_ADDR="localhost", MASTER_PORT=port).setup()


def test_the_wait_for_the_scheduler_has_a_limit(ms, monkeypatch):
    monkeypatch.setenv("DISTCORE_JOIN_TIMEOUT", "0.3")
    strategy = strategy_for({}, 2, RANK="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(distcore.free_port()))
    with pytest.raises(distcore.LaunchError, match=r"did not answer .* within 0\.3 s"):
        strategy.setup()


def test_ranks_without_an_address_are_told_what_to_export(ms):
    with pytest.raises(distcore.LaunchError, match="export MASTER_ADDR and MASTER_PORT"):
        strategy_for({}, 2).setup()


def test_a_forked_rank_that_cannot_be_given_its_device_fails(monkeypatch):
    from distcore_mindspore.runtime import device

    monkeypatch.setenv("DEVICE_ID", "1")
    monkeypatch.delattr("mindspore._c_expression.MSContext")
    with pytest.raises(distcore.PluginError, match="without --preload"):
        device.reset_after_fork()
