from typing import ClassVar

import distcore.testing


class TestCollective(distcore.testing.StrategySuite):
    name = "paddle"
    # A DistributedStrategy has no such settings. The Engine applies the first three, and setup() the last.
    applied_elsewhere = ("gradient_clipping", "batch.global_size", "batch.micro_size", "collective_timeout")
    test_rank_order_matches_the_layout = None  # test_the_running_groups_are_the_layouts checks the groups


class TestParameterServer(distcore.testing.StrategySuite):
    name = "paddle"
    config: ClassVar = {"strategy": "async", "paddle.fs_client": {"uri": "hdfs://namenode", "passwd": "hunter2"}}
    test_two_processes_run_the_collectives = None  # its servers would need a model; see scripts/clicks.py
    # The script makes its own batches from plan.batch, and setup() gives the timeout to the trainers' group.
    applied_elsewhere = ("batch.global_size", "batch.micro_size", "collective_timeout")
    # These need a build that has servers; see test_servers.py.
    test_setup_gives_up_after_join_timeout = None
    test_a_failing_rank_exits_without_waiting = None
    test_rank_order_matches_the_layout = None


class TestParallelConfig(distcore.testing.ParallelConfigSuite):
    backend = "paddle"


class TestEnvironment(distcore.testing.EnvironmentSuite):
    name = "paddle"
    ranks: ClassVar = [
        {
            "PADDLE_MASTER": "10.0.0.1:40000",
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": "4",
            "PADDLE_LOCAL_RANK": str(rank % 2),
            "PADDLE_LOCAL_SIZE": "2",
            "PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:1,10.0.0.1:2,10.0.0.2:1,10.0.0.2:2",
        }
        for rank in range(4)
    ]


class TestPaddleRec(distcore.testing.FormatSuite):
    name = "paddlerec"
    sample: ClassVar = {
        "runner": {
            "sync_mode": "async",
            "train_batch_size": 32,
            "thread_num": 4,
            "use_gpu": False,
            "geo_step": 100,
            "dump_fields": ["user"],
            "fs_client": {"uri": "hdfs://namenode", "passwd": "hunter2"},
        },
        "hyper_parameters": {"adam_d2sum": False},
        "table_parameters": {"embedding": {"shard_num": 10, "accessor": {"fea_dim": 11}}},
    }
    expected: ClassVar = {
        "backend": "paddle",
        "strategy": "async",
        "batch.micro_size": 32,
        "resources.accelerator": "cpu",
        "env.CPU_NUM": "4",
        "paddle.adam_d2sum": False,
    }
