import os
import signal

import pytest

import distcore

pytestmark = pytest.mark.usefixtures("toy")


def launched(**variables):
    return distcore.get_environment(environ={"RANK": "3", "WORLD_SIZE": "4", **variables})


def test_a_lone_process_trains_locally():
    with distcore.get_strategy("toy") as strategy:
        assert (strategy.is_main, strategy.is_worker, strategy.is_distributed, strategy.data_rank) == (
            True,
            True,
            False,
            0,
        )
        assert (strategy.all_gather("a"), strategy.broadcast(1), strategy.all_reduce(1.5, "mean")) == (["a"], 1, 1.5)
        assert strategy.native is strategy.native
        with pytest.raises(distcore.ConfigError, match="'avg'"):
            strategy.all_reduce(1, "avg")


def test_ranks_that_nothing_started_are_an_error_with_the_command():
    strategy = distcore.get_strategy("toy", {"resources": {"procs_per_node": 4}})
    with pytest.raises(distcore.LaunchError, match="distcore run -n 4 "):
        strategy.setup()


def test_one_process_on_one_of_several_nodes_is_warned():
    place = distcore.get_environment(environ={"TOY_JOB": "1", "TOY_NODES": "2"})
    with pytest.warns(distcore.DistcoreWarning, match="trains alone"), distcore.get_strategy("toy", environment=place):
        pass


def test_the_launched_world_wins_and_must_agree():
    strategy = distcore.get_strategy("toy", {"parallel": {"model_parallel": 2}}, environment=launched())
    assert (strategy.plan.world_source, strategy.plan.parallel.data_parallel, strategy.data_rank) == ("launched", 2, 1)
    assert not strategy.is_main
    for config in ({"resources": {"nodes": 2, "procs_per_node": 4}}, {"parallel": {"data_parallel": 8}}):
        with pytest.raises(distcore.ConfigError, match=r"4 ranks.*\b8\b"):
            distcore.get_strategy("toy", config, environment=launched())
    with pytest.raises(distcore.ConfigError, match="procs_per_node=2"):
        distcore.get_strategy("toy", {"resources": {"procs_per_node": 2}}, environment=launched(LOCAL_WORLD_SIZE="4"))


def test_setup_exports_variables_and_teardown_restores_them(monkeypatch):
    monkeypatch.setenv("KEPT", "before")
    task = distcore.get_environment(environ={"TOY_JOB": "1", "TOY_NODES": "1", "TOY_TASK": "0", "TOY_TASKS": "1"})
    strategy = distcore.get_strategy("toy", {"env": {"KEPT": "during"}}, environment=task)
    before = dict(os.environ)
    strategy.setup()
    strategy.setup()
    os.environ["BY_THE_FRAMEWORK"] = "1"
    assert (os.environ["KEPT"], os.environ["RANK"], os.environ["MASTER_ADDR"]) == ("during", "0", "127.0.0.1")
    strategy.teardown()
    assert dict(os.environ) == before


def test_a_subclass_may_call_super_and_a_failed_setup_leaves_nothing():
    toy = distcore.get_strategy("toy", {"env": {"EXPORTED": "1"}})
    calls = []

    class Child(type(toy)):
        def setup(self):
            super().setup()
            calls.append(os.environ["EXPORTED"])
            raise RuntimeError("no device")

    child = Child(toy.plan, toy.environment)
    with pytest.raises(RuntimeError, match="no device"):
        child.setup()
    assert (calls, child.is_set_up, "EXPORTED" in os.environ) == (["1"], False, False)


def test_a_subclass_may_give_setup_arguments():
    toy = distcore.get_strategy("toy")
    stages = []

    class Child(type(toy)):
        def setup(self, stage=None):
            super().setup()
            stages.append(stage)

    child = Child(toy.plan, toy.environment)
    child.setup(stage="fit")
    assert (stages, child.is_set_up) == (["fit"], True)
    child.teardown()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_lone_process_traps_from_its_first_poll_until_teardown(number):
    before = signal.getsignal(number)
    with distcore.get_strategy("toy") as strategy:
        assert signal.getsignal(number) == before
        assert not strategy.should_stop()
        signal.raise_signal(number)
        assert [strategy.should_stop(), strategy.should_stop()] == [True, True]
    assert signal.getsignal(number) == before


def test_stop_polling_gives_term_back_unless_the_script_is_saving():
    before = signal.getsignal(signal.SIGTERM)
    with distcore.get_strategy("toy") as strategy:
        strategy.should_stop()
        strategy.stop_polling()
        assert signal.getsignal(signal.SIGTERM) == before
        strategy.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert strategy.should_stop()
        strategy.stop_polling()
        assert signal.getsignal(signal.SIGTERM) != before


def test_a_missing_framework_gives_the_install_command(monkeypatch):
    monkeypatch.setenv("TOY_NEEDS_FRAMEWORK", "1")
    with pytest.raises(distcore.PluginError, match=r"needs toy_framework.*pip install toy_framework"):
        distcore.get_strategy("toy").native  # noqa: B018


@pytest.mark.parametrize("value", ["job.yaml", '{"backend": "toy", "precision": "bf16"}'])
def test_the_jobs_config_is_a_path_or_json(monkeypatch, tmp_path, value):
    (tmp_path / "job.yaml").write_text("backend: toy\nprecision: bf16")
    monkeypatch.setenv("DISTCORE_CONFIG", value)
    assert distcore.get_strategy().plan.precision == "bf16"
    assert distcore.get_strategy("toy", {}).plan.precision == "fp32"
