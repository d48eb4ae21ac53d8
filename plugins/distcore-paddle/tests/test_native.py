"""The real DistributedStrategy, on each tested release."""

import copy
import warnings

import pytest

import distcore
from distcore_paddle.parameter_server.tables import KEYS, SAVE

pytestmark = [pytest.mark.framework, pytest.mark.parameter_server, pytest.mark.filterwarnings("ignore")]


def native(config):
    return distcore.get_strategy("paddle", config).native


@pytest.mark.parametrize(
    ("mode", "a_sync", "k_steps", "guard", "use_ps_gpu"),
    [
        ("sync", False, 0, "cpu", 0),
        ("async", True, 0, "cpu", 0),
        ("geo", True, 400, "cpu", 0),
        ("heter", True, 0, "gpu", 0),
        ("gpubox", True, 0, "cpu", 1),
    ],
)
def test_each_mode_from_paddlerecs_flat_dict(mode, a_sync, k_steps, guard, use_ps_gpu):
    from paddle.distributed import fleet

    strategy = native({"runner.sync_mode": mode, "runner.geo_step": 400})
    assert type(strategy) is fleet.DistributedStrategy
    assert (strategy.a_sync, strategy.adam_d2sum, strategy.fs_client_param.uri) == (a_sync, True, "")
    names = ("k_steps", "heter_worker_device_guard", "use_ps_gpu")
    assert [strategy.a_sync_configs[name] for name in names] == [k_steps, guard, use_ps_gpu]


def test_the_server_settings_arrive_with_references_expanded(monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    monkeypatch.setenv("SCRATCH", "/scratch")
    lists = {"dump_fields": ["user", "item"], "dump_param": ["w"], "local_sparse": ["a"], "remote_sparse": ["b"]}
    client = {"uri": "hdfs://namenode", "user": "me", "passwd": "${env:PASSWORD}"}
    runner = {"sync_mode": "async", "dump_fields_path": "${env:SCRATCH}/dump", "fs_client": client, **lists}
    strategy = native({"runner": runner, "stat_var_names": ["auc"], "hyper_parameters": {"adam_d2sum": False}})
    wanted = {**lists, "dump_fields_path": "/scratch/dump", "stat_var_names": ["auc"]}
    assert {name: strategy.trainer_desc_configs[name] for name in wanted} == wanted
    got = strategy.fs_client_param
    assert (got.uri, got.user, got.passwd, got.hadoop_bin) == ("hdfs://namenode", "me", "hunter2", "hadoop")
    assert strategy.adam_d2sum is False
    for printed in (str(strategy), repr(strategy), repr(copy.deepcopy(strategy))):
        assert "hunter2" not in printed
        assert "hdfs://namenode" in printed
    assert strategy.fs_client_param.passwd == "hunter2"


def fields(message, prefix=""):
    """The dotted name of each field of a protobuf message that is set."""
    for field, value in message.ListFields():
        if field.message_type is None:
            yield prefix + field.name
        else:
            yield from fields(value if hasattr(value, "ListFields") else value[0], f"{prefix}{field.name}.")


def declared(descriptor, prefix=""):
    for field in descriptor.fields:
        yield from (
            declared(field.message_type, f"{prefix}{field.name}.") if field.message_type else [prefix + field.name]
        )


def test_the_table_keys_are_paddles_and_none_is_dropped():
    candidates = (2, True, [1.0, 2.0], "SSDSparseTable", "SparseAccessor", "SparseAdamSGDRule")

    def valid(key):
        return next(value for value in candidates if not distcore.check(table({key: value}), "paddle"))

    def table(settings):
        return {"strategy": "async", "paddle": {"table_parameters": {"emb": settings}}}

    keys = KEYS.keys() - {f"{SAVE}.num"}  # which is counted where it is left out
    (message,) = native(table({key: valid(key) for key in keys})).sparse_table_configs
    assert set(fields(message)) == keys | {"table_name"}
    assert set(declared(message.DESCRIPTOR)) == keys | {"table_name", "table_id", "type"}


@pytest.mark.parametrize(
    "config",
    [
        {
            "parallel": {"data_parallel": 2, "pipeline_stage": 2, "model_parallel": 2},
            "batch.micro_size": 4,
            "precision": "fp16",
        },
        {
            "parallel": {"data_parallel": 4, "zero_stage": 3, "offload": "cpu"},
            "batch.accumulation": 3,
            "precision": "bf16",
        },
    ],
)
def test_a_collective_strategy_is_what_describe_says(config):
    strategy = distcore.get_strategy("paddle", config)
    for name, wanted in strategy.describe().items():
        got = getattr(strategy.native, name)
        assert ({key: got[key] for key in wanted} if isinstance(wanted, dict) else got) == wanted


def test_with_no_cluster_it_warns_once_before_and_after_fleet_init():
    from paddle.distributed import fleet

    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            strategy = distcore.get_strategy(backend="paddle", config={"runner.sync_mode": "geo", "runner.geo_step": 4})
            assert strategy.native is strategy.native
        assert [warning.category for warning in caught].count(distcore.DistcoreWarning) == 1
        assert (strategy.is_distributed, strategy.native.a_sync_configs["k_steps"]) == (False, 4)
        fleet.init()


def test_every_paddlerec_file_builds(test_data):
    files = sorted((test_data / "configs" / "paddlerec").glob("*.yaml"))
    modes = [native(file).a_sync_configs["k_steps"] >= 0 for file in files]
    assert modes == ["sync_mode:" in file.read_text().replace("# sync_mode", "") for file in files]
    assert any(modes)
