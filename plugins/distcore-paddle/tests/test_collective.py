"""Collective training on real processes."""

import json
import re
import socket

import pytest

import distcore

pytestmark = pytest.mark.framework

CLIPPED = {"gradient_clipping": 0.2}
LAYOUTS = {
    2: {
        "data": {},
        "data, accumulated and clipped": {"batch": {"global_size": 32, "micro_size": 4}, **CLIPPED},
        "data, of a pipeline of one stage": {},
        "sharded": {"parallel": {"zero_stage": 1}},
        "sharded, accumulated and clipped": {"parallel": {"zero_stage": 1}, "batch": {"accumulation": 2}, **CLIPPED},
        "pipeline": {"parallel": {"pipeline_stage": 2}},
        "pipeline, accumulated and clipped": {
            "parallel": {"pipeline_stage": 2, "micro_batch_num": 4},
            "batch": {"global_size": 32, "micro_size": 4},
            **CLIPPED,
        },
    },
    4: {
        "data and sharded": {"parallel": {"zero_stage": 1, "shard_size": 2}, **CLIPPED},
        "data and pipeline": {"parallel": {"pipeline_stage": 2}, **CLIPPED},
        "sharded and pipeline": {"parallel": {"pipeline_stage": 2, "zero_stage": 1}, **CLIPPED},
    },
    1: {"alone": {"batch": {"accumulation": 4}, **CLIPPED}},
}
CASES = [(world, name) for world, layouts in LAYOUTS.items() for name in layouts]


@pytest.fixture(scope="module")
def jobs(launch, scripts, tmp_path_factory):
    """For each size of world, each rank's first random number and its view of the results."""
    done = {}

    def job(world):
        if world not in done:
            done[world] = None
            folder = tmp_path_factory.mktemp("layouts")
            launch(world, {}, scripts / "layouts.py", folder, json.dumps(LAYOUTS[world]))
            done[world] = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
        return done[world]

    return job


def plan_of(world, config):
    config = {**config, "resources": {"procs_per_node": world}}
    return distcore.get_strategy("paddle", config).plan


@pytest.mark.parametrize(("world", "name"), CASES)
def test_ends_where_one_process_of_plain_paddle_does(jobs, world, name):
    for rank in jobs(world)[0][1][name]:
        assert rank["error"] < 1e-6
        assert rank["moved"] > 1e-3
        assert (rank["from_unclipped"] > 1e-3) == ("gradient_clipping" in LAYOUTS[world][name])


@pytest.mark.parametrize(("world", "name"), CASES)
def test_the_running_groups_are_the_layouts(jobs, world, name):
    layout = plan_of(world, LAYOUTS[world][name]).layout
    for axis in ("replicate", "shard", "pipeline"):
        assert {tuple(rank[axis]) for rank in jobs(world)[0][1][name]} == set(map(tuple, layout.groups(axis)))


def test_each_layout_splits_what_it_says(jobs):
    results = jobs(2)[0][1]
    totals = {
        name: (
            results[name][0]["model"],
            *(sum(rank[key] for rank in results[name]) for key in ("parameters", "velocities")),
        )
        for name in ("data", "sharded", "pipeline")
    }
    assert totals == {
        "data": ("DataParallel", 16, 16),
        "sharded": ("ShardingParallel", 16, 8),
        "pipeline": ("PipelineParallel", 8, 8),
    }


def test_preloaded_ranks_draw_different_random_numbers(jobs):
    assert len({chance for chance, _ in jobs(4)}) == 4


@pytest.mark.parameter_server
def test_the_layout_is_communicate_topologys():
    from paddle.distributed import fleet

    parallel = {"zero_stage": 1, "shard_size": 2, "pipeline_stage": 3, "model_parallel": 2, "context_parallel": 2}
    strategy = distcore.get_strategy("paddle", {"parallel": {**parallel, "data_parallel": 4}})
    with pytest.warns(distcore.DistcoreWarning):
        native = strategy.native
    order = native.hybrid_parallel_order
    topology = fleet.CommunicateTopology(order, [native.hybrid_configs[f"{axis}_degree"] for axis in order])
    axes = {"dp": "replicate", "sharding": "shard", "pp": "pipeline", "sep": "context", "mp": "model"}
    for theirs, ours in axes.items():
        assert sorted(topology.get_comm_list(theirs)) == sorted(strategy.plan.layout.groups(ours))


def final_loss(output):
    return float(re.search(r"final loss (\S+) on", output)[1])


def test_the_example_ends_alike_under_every_launcher(examples, start, finish, cli):
    script = examples / "collective.py"
    flags = ("-n", 2, "--preload", "paddle", "--set", "parallel.pipeline_stage=2")
    losses = [final_loss(cli("run", *flags, "-c", script.with_suffix(".yaml"), script, "--checkpoint=").stdout)]
    launcher = ("-m", "paddle.distributed.launch", "--nproc_per_node", 2, "--host", "127.0.0.1")
    losses.append(final_loss(finish(start(*launcher, script, "--checkpoint="))))
    with socket.create_server(("127.0.0.1", 0)) as agent:  # torchrun's agent keeps the main port for itself
        shared = {
            "TORCHELASTIC_RUN_ID": "job",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": str(agent.getsockname()[1]),
        }
        ranks = [start(script, env={**shared, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        losses.append(final_loss("".join(map(finish, ranks))))
    assert losses == pytest.approx([losses[0]] * 3, abs=2e-4)
    assert losses[0] < 0.3


def test_a_collective_waits_for_as_long_as_collective_timeout_says(launch, tmp_path):
    (tmp_path / "late.py").write_text(
        "import distcore, signal\n"
        "with distcore.get_strategy() as strategy:\n"
        "    signal.pause() if strategy.is_main else strategy.barrier()\n"
    )
    done = launch(2, {"collective_timeout": 0.5}, tmp_path / "late.py", code=1)
    assert "1 rank(s) did not reach this collective within 0.5 s" in done.stderr


def test_signals_do_not_break_a_collective(launch, tmp_path):
    (tmp_path / "signalled.py").write_text(
        "import distcore, signal\n"
        "with distcore.get_strategy() as strategy:\n"
        "    signal.signal(signal.SIGALRM, lambda *_: None)\n"
        "    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)\n"
        "    total = sum(strategy.all_reduce(1.0, 'sum') for _ in range(500))\n"
        "    signal.setitimer(signal.ITIMER_REAL, 0)\n"
        "    print('total', total)\n"
    )
    assert launch(2, {}, tmp_path / "signalled.py").stdout.count("total 1000.0") == 2


def test_a_script_that_knows_only_paddle_runs(cli, tmp_path):
    (tmp_path / "plain.py").write_text(
        "import paddle\n"
        "paddle.distributed.fleet.init(is_collective=True)\n"
        "paddle.distributed.all_reduce(total := paddle.to_tensor([paddle.distributed.get_rank() + 1.0]))\n"
        "assert total.item() == 3\n"
        "import distcore\n"
        "with distcore.get_strategy() as strategy:\n"
        "    print('gathered', strategy.all_gather(strategy.data_rank))\n"
    )
    done = cli("run", "--backend", "paddle", "-n", 2, "--preload", "paddle", tmp_path / "plain.py")
    assert done.stdout.count("gathered [0, 1]") == 2


@pytest.mark.parametrize(
    "setting",
    [
        {"parallel.model_parallel": 2},
        {"parallel.context_parallel": 2},
        {"parallel.zero_stage": 2},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_what_a_cpu_cannot_do_is_refused_before_any_wait(setting):
    environment = distcore.get_environment(environ={"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"})
    with pytest.raises(distcore.ConfigError, match="paddlepaddle-gpu") as caught:
        distcore.get_strategy("paddle", setting, environment=environment).setup()
    assert [(finding.code, finding.key) for finding in caught.value.findings] == [("unsupported-build", *setting)]


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(distcore.LaunchError, match="needs gpu device 0, but Paddle sees 0"):
        distcore.get_strategy("paddle", {"resources.accelerator": "gpu"}).setup()


@pytest.mark.parametrize("mode", ["sync", "async", "geo", "heter"])
def test_a_build_without_servers_names_one_that_has_them(mode):
    config = {"strategy": mode, "paddle": {"servers": 1, **({"geo_step": 4} if mode == "geo" else {})}}
    with pytest.raises(distcore.ConfigError, match=r"(?s)has no parameter server.*3\.0\.0.*\[ps\]"):
        distcore.get_strategy("paddle", config).setup()


def test_a_server_job_on_a_build_without_servers_ends_at_once(launch, examples):
    done = launch(2, {"paddle": {"servers": 2}}, examples / "click_model.py", code=1)
    assert "has no parameter server" in done.stderr


@pytest.mark.filterwarnings("ignore")
def test_misuse_is_named():
    import paddle

    strategy = distcore.get_strategy("paddle", {"batch.accumulation": 2, **CLIPPED})
    model = paddle.nn.Linear(1, 1)

    def sgd(**options):
        return paddle.optimizer.SGD(**{"parameters": model.parameters(), **options})

    with pytest.raises(distcore.LaunchError, match="inside `with strategy:`"):
        strategy.prepare(model, sgd())
    with strategy:
        with pytest.raises(distcore.ConfigError, match="grad_clip of its own"):
            strategy.prepare(model, sgd(grad_clip=paddle.nn.ClipGradByValue(1)))
        with pytest.raises(distcore.ConfigError, match="each group"):
            strategy.prepare(model, sgd(parameters=[{"params": [parameter]} for parameter in model.parameters()]))
        with pytest.raises(TypeError, match="needs loss_fn"):
            strategy.train_step(model, sgd(), paddle.ones([3, 1]), paddle.ones([3, 1]))
        with pytest.raises(distcore.LaunchError, match="uses prepare"):
            strategy.minimize(None, sgd())
