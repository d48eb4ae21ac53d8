import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import distcore
from distcore.api import examine
from distcore.resolve.read import parse_settings

pytestmark = pytest.mark.usefixtures("toy")


def summarise(config, backend=None):
    return [(finding.severity, finding.code, finding.key) for finding in distcore.check(config, backend)]


def test_every_finding_comes_at_once_with_its_line():
    Path("job.yaml").write_text(
        "backend: toy\nprecison: bf16\nparallel:\n  context_parallel: 7\n"
        "batch:\n  global_size: 9\n  micro_size: 2\ntoy:\n  tuning:\n    mod: fast\n  servers: many\n"
    )
    findings = distcore.check("job.yaml")
    assert sorted((finding.line, finding.code, finding.key) for finding in findings) == [
        (2, "unknown-key", "precison"),
        (4, "unsupported-setting", "parallel.context_parallel"),
        (6, "batch-mismatch", "batch.global_size"),
        (10, "unknown-key", "toy.tuning.mod"),
        (11, "invalid-value", "toy.servers"),
    ]
    assert {finding.file for finding in findings} == {"job.yaml"}
    assert {"did you mean 'precision'?", "did you mean 'mode'?"} <= {finding.hint for finding in findings}


def test_a_key_outside_its_section_is_pointed_to_that_section():
    assert distcore.check({"zero_stage": 2})[0].hint == "did you mean 'parallel.zero_stage'?"


def test_later_files_win_and_flags_win_over_them():
    Path("a.yaml").write_text("parallel: {tensor_parallel: 2, zero_stage: 1}\ngradient_clipping: 1\nprecision: bf16")
    Path("b.toml").write_text("precision = 'fp16'\n[parallel]\nmodel_parallel = 4")
    flags = parse_settings(["parallel.zero_stage=3", "gradient_clipping=null", "env.V=1.10"])
    plan = examine(["a.yaml", Path("b.toml")], flags).require_plan()
    assert plan.parallel.model_parallel == 4
    assert plan.parallel.zero_stage == 3
    assert plan.precision == "fp16"
    assert plan.gradient_clipping is None
    assert plan.env == {"V": "1.10"}


def test_a_finding_points_at_the_layer_and_spelling_that_set_its_key():
    Path("a.yaml").write_text("precision: bf16\nparallel:\n  tensor_parallel: 3")
    Path("b.yaml").write_text("resources: {procs_per_node: 4}\nparallel: {zero_stage: 1}")
    (finding,) = examine(["a.yaml", "b.yaml"], {}).findings
    assert finding.file == "a.yaml"
    assert finding.line == 3
    (finding,) = examine(["a.yaml", "b.yaml"], {"parallel.model_parallel": 3}).findings
    assert finding.file is None
    assert finding.line is None


def test_a_setting_is_applied_or_refused():
    assert summarise({"gradient_clipping": 1}, "toy") == [("error", "unsupported-setting", "gradient_clipping")]
    assert (
        summarise({"parallel": {"context_parallel": 1, "offload": "none"}, "batch": {"accumulation": 1}}, "toy") == []
    )
    solved = {"batch": {"global_size": 8, "micro_size": 2}}
    assert summarise(solved, "toy") == [("error", "unsupported-setting", "batch.accumulation")]
    assert summarise({"parallel": {"model_parallel": 16}}, "toy") == [("error", "toy-limit", "parallel.model_parallel")]


def test_presets():
    assert distcore.get_strategy("toy", {"strategy": "Sharded"}).plan.parallel.zero_stage == 2
    assert distcore.get_strategy("toy", {"strategy": "None"}).plan.strategy is None
    assert summarise({"strategy": "sharded", "parallel": {"zero_stage": 2}}, "toy") == []
    conflict = {"strategy": "sharded", "parallel": {"zero_stage": 0}}
    assert summarise(conflict, "toy") == [("error", "preset-conflict", "parallel.zero_stage")]
    assert summarise({"strategy": "fancy"}, "toy") == [("error", "unsupported-preset", "strategy")]
    assert distcore.check({"strategy": "shardd"}, "toy")[0].hint == "did you mean 'sharded'?"


def test_sections_that_are_not_in_use_are_warnings(install):
    install(
        "other",
        """
        from toy_plugin import ToyStrategy
        class Other(ToyStrategy):
            name = "other"
        distcore_strategies = distcore.hookimpl(lambda: [Other])
        """,
    )
    assert summarise({"other": {"servers": 1}}, "toy") == [("warning", "unused-section", "other")]
    (finding,) = distcore.check({"slurm": {"partition": "gpu"}})
    assert finding.severity == "warning"
    assert "distcore-slurm" in finding.hint


def test_one_backends_section_implies_it():
    assert distcore.get_strategy(config={"toy": {"servers": 1}}).name == "toy"


def test_a_missing_backend_says_what_is_there_and_what_to_install():
    with pytest.raises(distcore.ConfigError, match=r"no backend is named[\s\S]*installed: toy"):
        distcore.get_strategy(config={})
    with pytest.raises(distcore.ConfigError, match=r"pip install \. \./plugins/distcore-paddle"):
        distcore.get_strategy("paddle")
    assert "did you mean 'toy'?" in distcore.check({}, "toyy")[0].hint


def test_a_foreign_file_is_recognised_by_content_and_keeps_its_lines():
    Path("theirs").write_text('{\n"extra": 1,\n"toy_batch": 7\n}')
    findings = examine(["theirs"], {"resources.procs_per_node": 2}).findings
    assert [(finding.code, finding.line) for finding in findings] == [("toy-ignored", 2), ("batch-mismatch", 3)]
    assert "written as toy_batch" in findings[1].message
    with pytest.warns(distcore.DistcoreWarning, match="toy-ignored"):
        assert distcore.get_strategy(config="theirs").plan.batch.global_size == 7


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('{"train_batch_size": 8}', "distcore-deepspeed"),
        ("runner: {a: 1}", "distcore-paddle"),
        ("name: x\nversion: 2", "own keys"),
    ],
)
def test_a_file_that_nothing_recognises(text, hint):
    Path("file").write_text(text)
    (finding,) = distcore.check("file")
    assert finding.code == "unrecognised-format"
    assert finding.file == "file"
    assert hint in finding.hint


def test_secrets_and_references(monkeypatch, cli):
    config = {"backend": "toy", "toy": {"password": "hunter2", "path": "${env:SCRATCH}/x"}}
    strategy = distcore.get_strategy(config=config)
    assert strategy.describe()["path"] == "${env:SCRATCH}/x"
    Path("job.json").write_text(json.dumps(config))
    Path("bad.yaml").write_text('toy:\n  password: "hunter2\n')
    shown = [strategy.describe(), strategy.plan, strategy.plan.config, cli("check", "job.json").stdout]
    shown += [
        cli("check", "--json", "job.json", "bad.yaml", code=1).stdout,
        distcore.check({"toy": {"password": ["hunter2"]}}),
    ]
    assert "hunter2" not in repr(shown)
    with pytest.raises(distcore.ConfigError, match="SCRATCH is not set"):
        strategy.native  # noqa: B018
    monkeypatch.setenv("SCRATCH", "/fast")
    assert strategy.native.path == "/fast/x"
    assert strategy.native.password.reveal() == "hunter2"


@pytest.mark.parametrize("env", [{"RANK": "0"}, {"A B": "1"}, {"A": ["x"]}, {"A": "\0"}])
def test_variables_that_cannot_work_are_refused(env):
    assert summarise({"env": env}) == [("error", "invalid-value", f"env.{next(iter(env))}")]


def test_the_stored_format_has_a_version():
    config = distcore.Config(backend="toy", parallel=distcore.ParallelConfig(zero_stage=1), toy={"servers": 1})
    assert json.loads(config.to_json())["version"] == 1
    assert distcore.Config(**json.loads(config.to_json())) == config
    assert distcore.get_strategy(config=config).plan.options.servers == 1
    assert "upgrade distcore" in distcore.check({"version": 2})[0].message


def test_check_ignores_this_machine(monkeypatch):
    monkeypatch.setenv("RANK", "nonsense")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert summarise({"resources": {"procs_per_node": 512, "accelerator": "gpu"}}, "toy") == []


@pytest.mark.parametrize(
    ("implied", "code", "key"),
    [
        ({"gradient_clipping": 1}, "unsupported-setting", "gradient_clipping"),
        ({"parallel": {"context_parallel": 2}}, "unsupported-setting", "parallel.context_parallel"),
        ({"parallel.zero_stag": 1}, "unknown-key", "parallel.zero_stag"),
        ({"batch.micro": 1}, "unknown-key", "batch.micro"),
        ({"parallel.zero_stage": 7}, "invalid-value", "parallel.zero_stage"),
        ({"parallel.tensor_parallel": 4}, "preset-conflict", "parallel.model_parallel"),
    ],
)
def test_a_preset_is_checked_like_a_config(monkeypatch, implied, code, key):
    monkeypatch.setitem(type(distcore.get_strategy("toy")).presets, "faulty", implied)
    (finding,) = distcore.check({"strategy": "faulty", "parallel": {"model_parallel": 2}}, "toy")
    assert finding.severity == "error"
    assert finding.code == code
    assert finding.key == key
    assert "the preset 'faulty'" in finding.message


def test_a_backend_may_be_given_as_its_class():
    cls = type(distcore.get_strategy("toy"))
    assert type(distcore.get_strategy(cls)) is cls
    with pytest.raises(distcore.PluginError, match="Unlisted is not an installed backend"):
        distcore.get_strategy(type("Unlisted", (cls,), {}))


def test_lazy_options_are_imported_only_when_they_are_read(install):
    install(
        "lazy",
        """
        class Lazy(distcore.Strategy):
            name, Options = "lazy", distcore.lazy_options("toy_plugin", "ToyOptions")
            describe = build_native = setup = teardown = all_gather = lambda self: None
        distcore_strategies = distcore.hookimpl(lambda: [Lazy])
        """,
    )
    program = """if True:
        import distcore, pickle, sys
        plan = distcore.get_strategy("lazy").plan
        assert "pydantic" not in sys.modules
        assert plan.options.path == "/data"
        assert pickle.loads(pickle.dumps(plan)) == plan
        assert b"plugin_sections" not in pickle.dumps(plan)
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"DISTCORE_DISABLE_PLUGINS": "toy"}, check=True)
