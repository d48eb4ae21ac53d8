"""The contract suites pass on a sound plugin, and each check fails on one that is broken for it."""

import textwrap
from pathlib import Path
from typing import ClassVar

import pytest

from distcore import testing


class Strategy(testing.StrategySuite):
    name = "toy"
    config: ClassVar = {"toy.password": "hunter2"}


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


LAX = "model_config['extra'] = 'allow'"
FAULTS = {
    (Strategy, "is_found_through_its_entry_point"): "del distcore_strategies",
    (Strategy, "imports_no_framework_until_native"): "ToyStrategy.frameworks = ('pydantic',)",
    (Strategy, "touches_nothing_until_setup"): also(
        "ToyStrategy", "describe", "os.environ['N'] = str(self.plan.world_size)"
    ),
    (Strategy, "applies_or_refuses"): "ToyStrategy.supports += ('gradient_clipping',)",
    (Strategy, "refuses_an_unknown_option"): f"ToyOptions.{LAX}",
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
    (Target, "refuses_an_unknown_option"): f"QueueOptions.{LAX}",
    (
        Target,
        "the_job_carries_its_script_and_config",
    ): "ToyTarget.render = lambda s, job: distcore.Rendered(text=str(job.arguments))",
    (Target, "render_touches_nothing"): also("ToyTarget", "render", "os.system('true')"),
}
SUITES = (Strategy, Parallel, Environment, Format, Target)


def run(suite, check, folder):
    arguments = {
        "applies_or_refuses": ["gradient_clipping"],
        "check_gives_findings_and_touches_nothing": [{}],
        "two_processes_run_the_collectives": [folder],
        "translates_the_sample_from_a_file": [folder],
    }
    getattr(suite(), f"test_{check}")(*arguments.get(check, []))


def test_every_check_has_a_fault_here():
    assert {(suite, name[5:]) for suite in SUITES for name in dir(suite) if name.startswith("test_")} == set(FAULTS)


def test_a_sound_plugin_passes(toy, tmp_path):
    for suite, check in FAULTS:
        run(suite, check, tmp_path)


@pytest.mark.parametrize(("suite", "check"), FAULTS, ids=lambda value: getattr(value, "__name__", value))
def test_a_broken_plugin_fails(toy, tmp_path, suite, check):
    with Path("site/toy_plugin.py").open("a") as file:
        file.write("\nfrom dataclasses import replace\n" + textwrap.dedent(FAULTS[suite, check]) + "\n")
    with pytest.raises(AssertionError):
        run(suite, check, tmp_path)
