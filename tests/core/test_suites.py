"""The contract suites pass on a correct plugin, and each check fails on a plugin with the fault that it looks for."""

import inspect
from pathlib import Path
from typing import ClassVar

import pytest

from distcore import testing


class Strategy(testing.StrategySuite):
    name = "toy"
    config: ClassVar = {"toy.password": "hunter2"}

    @staticmethod
    def framework_group(strategy, axis):
        """The toy framework keeps the ranks of one model together, and likewise those of one shard group."""
        rank = strategy.environment.global_rank
        return [rank // 2 * 2, rank // 2 * 2 + 1] if axis in ("model", "shard") else [rank % 2, rank % 2 + 2]


class Parallel(testing.ParallelConfigSuite):
    backend = "toy"


class Environment(testing.EnvironmentSuite):
    name = "toycluster"
    ranks = tuple(
        {"TOY_JOB": "1", "TOY_NODES": "1", "TOY_MAIN": "m", "TOY_PORT": "9", "TOY_TASK": task, "TOY_TASKS": "2"}
        for task in "01"
    )


class Format(testing.FormatSuite):
    name = "toyfile"
    sample: ClassVar = {"toy_batch": 8}
    expected: ClassVar = {"batch.global_size": 8}


class Target(testing.TargetSuite):
    name = "toyqueue"


def detect_then(change):
    return f"ToyCluster.detect = classmethod(lambda cls, environ, real=ToyCluster.detect: (real(environ) and {change}))"


def also(owner, method, statement):
    return f"def broken(self, *args, real={owner}.{method}):\n    {statement}\n    return real(self, *args)\n{owner}.{method} = broken"


def shell_target(command="shlex.join(job.arguments)", config="shlex.quote(job.config)", nodes="job.nodes"):
    """A target that writes a batch script, from these expressions."""
    return f"""
import shlex
def render(self, job):
    lines = ["# the user's job", "#QUEUE -N " + str({nodes}), "export DISTCORE_CONFIG=" + {config}, "python " + {command}]
    return distcore.Rendered(text="\\n".join(lines))
ToyTarget.render = render
"""


ACCUMULATES = "ToyStrategy.supports += ('batch.accumulation',)\n"
REFUSES_NOTHING = "model_config['extra'] = 'allow'"
#: For each check, the ways to break the toy plugin that it must catch.
FAULTS = {
    (Strategy, "is_found_through_its_entry_point"): "del distcore_strategies",
    (Strategy, "imports_no_framework_until_native"): "ToyStrategy.frameworks = ('pydantic',)",
    (Strategy, "touches_nothing_until_setup"): also(
        "ToyStrategy", "describe", "os.environ['N'] = str(self.plan.world_size)"
    ),
    (Strategy, "applies_or_refuses"): [
        "ToyStrategy.supports += ('gradient_clipping',)",
        "ToyStrategy.supports += ('collective_timeout',)",
        ACCUMULATES,
        "ToyStrategy.describe = lambda self, real=ToyStrategy.describe: real(self) | {'micro_size': 32}",
    ],
    (Strategy, "applies_the_batch_term_that_is_solved"): ACCUMULATES
    + "ToyStrategy.describe = lambda self: self.plan.config.batch.to_dict()",
    (Strategy, "supports_and_presets_name_real_keys"): [
        "ToyStrategy.supports += ('parallel.zero',)",
        "ToyStrategy.presets['faulty'] = {'parallel.zero': 1}",
        "ToyStrategy.presets['faulty'] = {'toy.server': 1}",
        "ToyStrategy.presets['faulty'] = {'gradient_clipping': 1}",
    ],
    (Strategy, "setup_gives_up_after_join_timeout"): "ToyStrategy.join_timeout = 1800",
    (Strategy, "a_failing_rank_exits_without_waiting"): "ToyStrategy.teardown = ToyStrategy.barrier",
    (Strategy, "rank_order_matches_the_layout"): [
        "ToyParallel.axis_order = ('model', 'data', 'pipeline', 'context')",
        "ToyStrategy.data_rank = property(lambda self: self.environment.global_rank % 2)",
    ],
    (Strategy, "refuses_an_unknown_option"): f"ToyOptions.{REFUSES_NOTHING}",
    (
        Strategy,
        "describe_is_json_and_holds_no_secret",
    ): "ToyStrategy.describe = lambda s: {'p': s.plan.options.password.reveal()}",
    (Strategy, "two_processes_run_the_collectives"): "ToyStrategy.all_gather = lambda self, value: [value, value]",
    (Parallel, "is_found_through_its_entry_point"): "ToyParallel.backend = 'other'",
    (Parallel, "orders_every_axis_once"): "ToyParallel.axis_order = ('data', 'tensor')",
    (Parallel, "check_gives_findings_and_touches_nothing"): "ToyParallel.check = lambda self, world: ['too big']",
    (Environment, "is_found_through_its_entry_point"): "del distcore_environments",
    (Environment, "is_absent_from_empty_variables"): "ToyCluster.detect = classmethod(lambda cls, environ: cls())",
    (Environment, "detect_touches_nothing"): detect_then("__import__('socket').gethostbyname('localhost')"),
    (Environment, "positions_cover_the_job_once"): detect_then("replace(real(environ), global_rank=0)"),
    (Environment, "all_agree_on_the_address"): detect_then(
        "replace(real(environ), main_port=1 + int(environ['TOY_TASK']))"
    ),
    (Environment, "a_malformed_number_is_an_error_that_names_its_variable"): detect_then(
        "replace(real(environ), sources={})"
    ),
    (Format, "is_found_through_its_entry_point"): "ToyFormat.recognises = lambda self, data: False",
    (Format, "does_not_claim_other_files"): "ToyFormat.recognises = lambda self, data: True",
    (Format, "translates_the_sample_from_a_file"): "ToyFormat.read = lambda self, data: ({'backend': 'toy'}, [])",
    (Format, "read_touches_nothing"): also("ToyFormat", "read", "args[0]['seen'] = True"),
    (Format, "a_value_of_the_wrong_type_never_crashes_it"): also("ToyFormat", "read", "int(args[0]['toy_batch'])"),
    (Target, "is_found_through_its_entry_point"): "del distcore_targets",
    (Target, "refuses_an_unknown_option"): f"QueueOptions.{REFUSES_NOTHING}",
    (
        Target,
        "the_job_carries_its_script_and_config",
    ): "ToyTarget.render = lambda s, job: distcore.Rendered(text=str(job.arguments))",
    (Target, "an_argument_reaches_the_script_as_it_is"): [
        shell_target(command="' '.join(job.arguments)"),
        shell_target(command="' '.join(map(json.dumps, job.arguments))"),
        shell_target(command="' '.join(map(repr, job.arguments))"),
        "ToyTarget.render = lambda s, job: distcore.Rendered(text=json.dumps({'sh': ' '.join(job.arguments)}))",
    ],
    (Target, "the_config_reaches_the_nodes_as_it_is"): [
        shell_target(config="job.config"),
        shell_target(config="chr(39) + job.config + chr(39)"),
    ],
    (Target, "asks_for_the_jobs_nodes"): shell_target(nodes="1"),
    (Target, "render_touches_nothing"): also("ToyTarget", "render", "os.system('true')"),
}
SUITES = (Strategy, Parallel, Environment, Format, Target)


CASES = [
    pytest.param(suite, check, fault, id=f"{suite.__name__}-{check}-{number}")
    for (suite, check), faults in FAULTS.items()
    for number, fault in enumerate([faults] if isinstance(faults, str) else faults)
]


def run(suite, check, folder):
    """Run one check as pytest would: once for each of its parameters, in a folder of its own."""
    method = getattr(suite(), f"test_{check}")
    marks = [mark.args for mark in getattr(method, "pytestmark", ()) if mark.name == "parametrize"]
    cases = [{name: value} for name, values in marks for value in values] or [{}]
    for number, arguments in enumerate(cases):
        if "tmp_path" in inspect.signature(method).parameters:
            arguments["tmp_path"] = folder / f"{check}-{number}"
            arguments["tmp_path"].mkdir()
        method(**arguments)


def change_the_plugin(code):
    with Path("site/toy_plugin.py").open("a") as file:
        file.write(f"\nfrom dataclasses import replace\n{code}\n")


def test_every_check_has_a_fault_here():
    assert {(suite, name[5:]) for suite in SUITES for name in dir(suite) if name.startswith("test_")} == set(FAULTS)


@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
def test_a_correct_plugin_passes(toy, tmp_path):
    for suite, check in FAULTS:
        run(suite, check, tmp_path)


@pytest.mark.parametrize(
    "command", ["shlex.join(job.arguments)", "'-c ' + shlex.quote(shlex.join(job.arguments))"], ids=["plain", "nested"]
)
def test_a_correct_batch_script_passes(toy, tmp_path, command):
    change_the_plugin(shell_target(command))
    for check in (check for suite, check in FAULTS if suite is Target):
        run(Target, check, tmp_path)


@pytest.mark.parametrize(("suite", "check", "fault"), CASES)
@pytest.mark.filterwarnings("ignore::distcore.DistcoreWarning")
def test_a_faulty_plugin_fails(toy, tmp_path, monkeypatch, suite, check, fault):
    change_the_plugin(fault)
    monkeypatch.setattr(Strategy, "patience", 1)
    with pytest.raises(AssertionError) as caught:
        run(suite, check, tmp_path)
    assert "the job failed too early" not in str(caught.value)
    assert "Traceback" not in str(caught.value)


def test_a_backend_that_splits_the_model_must_state_or_check_its_rank_order(toy, tmp_path, monkeypatch):
    change_the_plugin("del distcore_parallel_configs")
    monkeypatch.delattr(Strategy, "framework_group")
    with pytest.raises(AssertionError, match="axis_order"):
        run(Strategy, "rank_order_matches_the_layout", tmp_path)
