import pytest

import distcore
import distcore.testing


def launched(rank, **changes):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": "4",
        "LOCAL_RANK": str(rank % 2),
        "LOCAL_SIZE": "2",
        "CROSS_RANK": str(rank // 2),
        "CROSS_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        **changes,
    }


class TestStrategy(distcore.testing.StrategySuite):
    name = "deepspeed"
    applied_elsewhere = ("collective_timeout",)  # test_engine.py reads it from every group
    test_rank_order_matches_the_layout = None  # test_engine.py compares DeepSpeed's groups with the layout


class TestFormat(distcore.testing.FormatSuite):
    name = "deepspeed"
    sample = {  # noqa: RUF012
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}},
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
        "tensor_parallel": {"autotp_size": 2},
        "pipeline": {"stages": "auto"},
        "sequence_parallel_size": 1,
    }
    expected = {"parallel.zero_stage": 3, "parallel.offload": "cpu", "precision": "bf16"}  # noqa: RUF012


class TestEnvironment(distcore.testing.EnvironmentSuite):
    name = "deepspeed"
    ranks = tuple(map(launched, range(4)))


def test_the_launchers_node_is_read():
    environment = distcore.get_environment(environ=launched(3))
    assert (environment.node_rank, environment.num_nodes, environment.local_world_size) == (1, 2, 2)


def test_a_launcher_further_in_wins():
    assert distcore.get_environment(environ=launched(0, TORCHELASTIC_RUN_ID="none")).name == "torchrun"


def test_a_bad_variable_is_named():
    with pytest.raises(distcore.DetectionError, match="CROSS_RANK"):
        distcore.get_environment(environ=launched(0, CROSS_RANK="2"))
