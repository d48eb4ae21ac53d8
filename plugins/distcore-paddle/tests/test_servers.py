"""The parameter-server modes, on real servers."""

import json
import os
import re

import pytest

import distcore
from distcore.testing import weight_difference

pytestmark = pytest.mark.parameter_server

WEIGHTS = ("first", "second", "people", "adverts")
TABLES = {"table_parameters": {"people": {"shard_num": 4}, "adverts": {"shard_num": 2}}}
#: For each mode: its options, its number of steps, and the script's flags.
MODES = {
    "sync": (TABLES, 100, ("--unbounded",)),
    "async": (TABLES, 500, ("--unbounded", "--dataset")),
    "geo": ({"geo_step": 4}, 200, ("--dataset",)),
    "heter": ({"heter_workers": 2, **TABLES}, 200, ("--unbounded", "--dataset")),
}


def read(path):
    import numpy as np

    return dict(np.load(path))


def distance(ours, theirs):
    return weight_difference({"": ours}, {"": theirs})


@pytest.fixture
def train(launch, scripts, tmp_path):
    def run(mode, options, *flags, trainers=2, servers=2, code=0):
        config = {"strategy": mode, "paddle": {"servers": servers, **options}}
        output = tmp_path / "state.npz"
        output.unlink(missing_ok=True)
        done = launch(trainers, config, scripts / "clicks.py", output, *flags, code=code, cwd=tmp_path)
        return done.stderr if code else read(output)

    return run


@pytest.mark.parametrize("mode", MODES)
def test_trains_and_the_next_job_goes_on_from_what_it_saved(train, tmp_path, mode):
    options, steps, flags = MODES[mode]
    state = train(mode, options, "--steps", steps, "--save", "model", *flags)
    assert state["loss_after"] < state["loss_before"] * 0.5
    for name in WEIGHTS:
        assert distance(state[f"{name}_after"], state[f"{name}_before"]) > 0.01, name
    assert state["steps"] >= steps
    assert state["loss_after"] * 0.3 < state["mean_loss"] < state["loss_before"]
    if "--dataset" in flags and mode != "heter":
        assert state["steps"] > 1.9 * steps
        assert 0 < state["dataset_loss"] < state["mean_loss"]
    if "table_parameters" in options:
        assert sorted(len(os.listdir(tmp_path / "model" / table)) for table in ("000", "001")) == [2, 4]
    if mode == "geo":
        moments = {name: array for name, array in read(tmp_path / "model/parameters.npz").items() if "moment" in name}
        assert "people_moment2_0" in moments
        assert all(abs(array).max() < 1 for array in moments.values())
    resumed = train(
        mode, options, "--resume", "model", *(flag for flag in flags if flag != "--dataset"), trainers=1, servers=1
    )
    for name in (*WEIGHTS, "loss"):  # the servers write six digits
        assert resumed[f"{name}_before"] == pytest.approx(state[f"{name}_after"], rel=1e-4, abs=1e-5), name


def test_geo_trains_an_embedding_that_only_the_servers_hold(train):
    options = {"geo_step": 4, "local_sparse": ["people"], "remote_sparse": ["adverts"]}
    state = train("geo", options, "--steps", 300, "--unbounded")
    assert state["loss_after"] < state["loss_before"] * 0.5
    assert abs(state["adverts_after"][:, 0]).max() > 0.01  # this column starts at 0; the others start at random


def test_geo_always_starts_and_from_the_first_trainers_weights(launch, scripts):
    done = launch(4, {"paddle": {"servers": 1, "geo_step": 4}}, scripts / "geo_start.py", timeout=180)
    assert done.stdout.count("agreed True") == 4


@pytest.mark.framework
def test_every_optimizer_trains_a_sparse_embedding_as_it_does_a_dense_one(scripts, start, finish):
    import numpy as np

    results = json.loads(re.search(r"tables (.*)", finish(start(scripts / "twins.py")))[1])
    assert len(results) == 29
    for case, tables in results.items():
        ours, plain = np.array(tables)
        assert distance(plain, np.full_like(plain, 0.1)) > 1e-4, case
        assert distance(ours, plain) < 1e-5, case


def test_sync_with_sgd_ends_where_one_trainer_and_plain_paddle_do(train, scripts, start, finish, tmp_path):
    flags = ("--steps", 15, "--optimizer", "SGD")
    two = train("sync", {}, *flags, "--unbounded")
    one = train("sync", {}, *flags, "--unbounded", trainers=1, servers=1)
    finish(start(scripts / "clicks.py", "plain.npz", "--plain", *flags))
    plain = read(tmp_path / "plain.npz")
    for name in WEIGHTS:
        assert distance(two[f"{name}_after"], one[f"{name}_after"]) < 1e-6, name
        assert distance(two[f"{name}_after"], plain[f"{name}_after"]) < 1e-6, name
        assert distance(two[f"{name}_after"], two[f"{name}_before"]) > 1e-3, name


def test_sync_is_exact_with_padding_huge_ids_and_rows_of_varying_length(launch, scripts):
    jobs = [launch(trainers, {"strategy": "sync"}, scripts / "ragged.py") for trainers in (1, 2)]
    one, two = (json.loads(re.search(r"weights (.*)", job.stdout)[1]) for job in jobs)
    assert two == pytest.approx(one, abs=1e-6)
    first, final = losses(jobs[1].stdout)
    assert final < first / 2


@pytest.mark.parametrize("mode", ["async", "heter"])
def test_sgd_moves_each_row_by_the_rate_times_its_gradient(launch, scripts, mode):
    """The script also has initializers that stock Paddle's servers crash on."""
    import numpy as np

    output = launch(1, {"strategy": mode}, scripts / "table_rule.py").stdout
    result = json.loads(re.search(r"result (.*)", output)[1])
    rate = 4.0
    share_of_batch = np.array([[0.75], [0.75], [0.75], [0.25]]).repeat(4, axis=1)
    assert result["moved"]["dense"] == pytest.approx(rate, rel=1e-4)
    assert np.array(result["moved"]["bounded"]) == pytest.approx(rate * share_of_batch, rel=1e-4)
    assert np.array(result["moved"]["unbounded"]) == pytest.approx(rate * share_of_batch, rel=1e-4)
    assert np.array(result["moved"]["shared"]) == pytest.approx(rate, rel=1e-4)
    assert 0 < result["drawn"] <= 0.01


def test_a_dataset_is_dumped_where_the_config_says(train, tmp_path):
    dumps = {"dump_fields_path": str(tmp_path / "dump"), "dump_param": ["second"]}
    train("async", dumps, "--steps", 3, "--dataset", trainers=1, servers=1)
    assert "second" in "".join(path.read_text() for path in (tmp_path / "dump").iterdir())


@pytest.mark.parametrize(
    ("mode", "options", "flags", "message"),
    [
        ("async", {"table_parameters": {"peple": {"shard_num": 4}}}, (), "did you mean 'people'"),
        ("geo", {"geo_step": 4}, ("--unbounded",), "is_sparse=True"),
        ("geo", {"geo_step": 4, "local_sparse": ["people", "adverts"]}, (), "at least one in each list"),
        ("async", {"local_sparse": ["people"]}, (), "the servers hold every embedding"),
        ("async", {}, ("--pretrained",), "cannot follow its initializer"),
        ("async", {}, ("--resume", "nowhere"), "holds no table"),
        ("async", {}, ("--save", "my model"), "no spaces"),
    ],
)
def test_what_paddle_would_ignore_or_crash_on_is_named(train, mode, options, flags, message):
    assert message in train(mode, options, *flags, trainers=1, servers=1, code=1)


# The handler stands for a destructor whose lock brpc's sampler thread held at the fork, which is a matter of chance.
NEVER_DESTROYED = "import ctypes, paddle; libc = ctypes.CDLL(None); libc.__cxa_atexit(libc.pause, None, None)"
ENDING = """
import atexit, ctypes, sys
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
atexit.register(print, "from Python")
sys.exit(3)
"""


def test_a_preloaded_rank_ends_whatever_was_locked_at_the_fork(cli, tmp_path):
    (tmp_path / "library.py").write_text(NEVER_DESTROYED)
    (tmp_path / "ending.py").write_text(ENDING)
    assert cli("run", "--preload", "library", "ending.py", cwd=tmp_path, code=3, timeout=120).stdout == "from Python\n"
    assert (tmp_path / "c.txt").read_text() == "from C"


ROLES = """
import distcore
from distcore.testing import weight_difference
with distcore.get_strategy() as strategy:
    if strategy.is_worker:
        print("gathered", strategy.all_gather(strategy.data_rank))
        {work}
    else:
        strategy.serve()
"""


def test_roles_with_no_model_start_and_end(launch, tmp_path):
    (tmp_path / "roles.py").write_text(ROLES.format(work=""))
    assert launch(2, {"paddle": {"heter_workers": 1}}, tmp_path / "roles.py").stdout.count("gathered [0, 1]") == 2


def test_a_server_that_was_not_given_the_model_says_so(launch, tmp_path):
    loss = "paddle.static.nn.fc(paddle.static.data('x', [-1, 2]), 1).mean()"
    work = f"import paddle; strategy.minimize({loss}, paddle.optimizer.SGD(0.1))"
    (tmp_path / "roles.py").write_text(ROLES.format(work=work))
    done = launch(1, {"paddle": {"servers": 1}}, tmp_path / "roles.py", code=1)
    assert "call minimize() before serve()" in done.stderr


def test_a_script_may_drive_fleet_by_itself(launch, tmp_path):
    (tmp_path / "own.py").write_text(
        "import distcore, numpy, paddle\n"
        "from paddle.distributed import fleet\n"
        "with distcore.get_strategy() as strategy:\n"
        "    rows = paddle.static.nn.embedding(paddle.static.data('ids', [-1, 1], 'int64'), [4, 4], is_sparse=True)\n"
        "    loss = (paddle.static.nn.fc(rows, 1) - 1).square().mean()\n"
        "    strategy.prepare(None, paddle.optimizer.SGD(0.1))[1].minimize(loss)\n"
        "    if strategy.is_worker:\n"
        "        (executor := paddle.static.Executor('cpu')).run(paddle.static.default_startup_program())\n"
        "        fleet.init_worker()\n"
        "        for _ in range(50):\n"
        "            (value,) = executor.run(feed={'ids': numpy.array([[1], [2]])}, fetch_list=[loss])\n"
        "        print('final loss', value)\n"
        "        fleet.stop_worker()\n"
        "    else:\n"
        "        strategy.serve()\n"
    )
    config = {"paddle": {"servers": 1, "geo_step": 4}}
    (final,) = losses(launch(1, config, tmp_path / "own.py").stdout)
    assert final < 0.01


@pytest.mark.parametrize(("mode", "reader"), [("async", "dataset"), ("async", "batches"), ("geo", "dataset")])
def test_a_paddlerec_trainer_needs_only_its_get_strategy_replaced(cli, scripts, tmp_path, mode, reader):
    runner = {"sync_mode": mode, "thread_num": 1, "use_gpu": 0, "geo_step": 4}
    config = {"runner": runner, "table_parameters": {"people": {"shard_num": 3}}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    flags = ("-c", "config.yaml", "-n", 2, "--preload", "paddle")
    done = cli("run", *flags, scripts / "paddlerec_trainer.py", mode, reader, cwd=tmp_path)
    output = done.stdout + done.stderr
    assert "FatalError" not in output
    assert "C++ Traceback" not in output
    if mode == "async":
        assert len(os.listdir(tmp_path / "model/000")) == 3
    results = re.findall(r"loss (\S+) to (\S+), dense weights moved (\S+);", output)
    assert len(results) == 2
    for first, final, moved in results:
        assert float(final) < float(first) / 2
        assert float(moved) > 0.01


def test_a_host_may_hold_only_servers(examples, start, finish):
    shared = ("--nodes", 2, "--main-address", "127.0.0.1", "--main-port", distcore.free_port(), "--preload", "paddle")
    script = examples / "click_model.py"
    run = ("-m", "distcore", "run", "-c", script.with_suffix(".yaml"), *shared)
    hosts = [start(*run, "--node-rank", rank, "-n", workers, script) for rank, workers in ((0, 0), (1, 2))]
    serving, training = map(finish, hosts)
    first, final = losses(training)
    assert final < first * 0.7
    assert not losses(serving)
    assert "step 500: loss" in training


def test_a_metric_has_one_value_and_evaluating_leaves_trainings_totals(launch, scripts):
    output = launch(1, {"strategy": "async"}, scripts / "auc.py").stdout
    result = json.loads(re.search(r"result (.*)", output)[1])
    assert result["values"] == pytest.approx([result["by_counting_pairs"]] * 2, abs=1e-6)
    assert result["values"][0] == result["values"][1]
    assert result["samples_in_totals"] == 20 * 32


def losses(output):
    return [float(loss) for loss in re.findall(r"(?:first|final) loss (\S+)", output)]


def test_the_example_trains_and_a_secret_is_not_printed(cli, examples):
    script = examples / "click_model.py"
    client = ("--set", "paddle.fs_client.uri=file:///", "--set", "paddle.fs_client.passwd=hunter2")
    done = cli("run", "--set", "paddle.servers=2", "-n", 2, "--preload", "paddle", *client, script)
    first, final = losses(done.stdout)
    assert final < first * 0.7
    assert "hunter2" not in done.stdout + done.stderr


def test_paddles_own_launcher_runs_the_example_and_ends(examples, start, finish, tmp_path):
    server, trainer, gloo = (distcore.free_port() for _ in range(3))
    flags = ("--servers", f"127.0.0.1:{server}", "--trainers", f"127.0.0.1:{trainer}", "--gloo_port", gloo)
    finish(start("-m", "paddle.distributed.launch", "--host", "127.0.0.1", *flags, examples / "click_model.py"))
    first, final = losses((tmp_path / "log" / "workerlog.0").read_text())
    assert final < first * 0.7


@pytest.mark.framework
def test_a_lone_process_trains_locally(scripts, start, finish, tmp_path):
    config = {"DISTCORE_CONFIG": '{"backend": "paddle", "strategy": "async"}'}
    output = finish(start(scripts / "clicks.py", "state.npz", "--steps", 100, "--unbounded", "--save", "m", env=config))
    assert output.count("no cluster was found") == 1
    state = read(tmp_path / "state.npz")
    assert state["loss_after"] < state["loss_before"] * 0.5
    assert distance(read(tmp_path / "m" / "parameters.npz")["adverts"][1:], state["adverts_after"]) == 0


@pytest.mark.framework
def test_gpubox_is_refused_on_a_cpu_build():
    with pytest.raises(distcore.ConfigError, match="WITH_HETERPS"):
        distcore.get_strategy("paddle", {"strategy": "gpubox"}).setup()


def test_ranks_without_servers_are_told_the_command():
    environment = distcore.get_environment(environ={"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(
        distcore.LaunchError, match=r"distcore run --backend paddle --strategy async --set paddle\.servers=3"
    ):
        distcore.get_strategy("paddle", {"paddle.servers": 3}, environment=environment).setup()


def test_the_workarounds_refuse_a_release_that_they_were_not_written_for(monkeypatch):
    import paddle

    from distcore_paddle.workarounds import require_known_release

    require_known_release("sync")
    monkeypatch.setattr(paddle, "__version__", "3.9.0")
    with pytest.raises(distcore.ConfigError, match=r"not 3\.9\.0"):
        require_known_release("sync")


def test_a_trainer_that_never_comes_is_named(start, finish):
    ports = [distcore.free_port() for _ in range(2)]
    shared = {
        "PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{ports[0]}",
        "PADDLE_GLOO_HTTP_ENDPOINT": f"127.0.0.1:{ports[1]}",
        "PADDLE_TRAINERS_NUM": "2",
        "POD_IP": "127.0.0.1",
        "PADDLE_PORT": str(ports[0]),
        "DISTCORE_JOIN_TIMEOUT": "4",
    }
    join = ("-c", "import distcore; distcore.get_strategy('paddle', {'strategy': 'async'}).setup()")
    server = start(*join, env={**shared, "TRAINING_ROLE": "PSERVER"})
    trainer = start(*join, env={**shared, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "0"})
    assert "1 did not join within 4 s" in finish(server, code=1)
    assert "DISTCORE_JOIN_TIMEOUT" in finish(trainer, code=1)
