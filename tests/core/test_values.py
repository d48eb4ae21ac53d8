"""Values arrive as they were typed, and null resets a key."""

import json
from pathlib import Path

import pytest

import distcore
from distcore.api import examine
from distcore.resolve.read import parse_settings

SPELLINGS = ["1.10", "12_345", "1e3", "0x1F", "+7", "010", "True", "no", "5", "-0"]


@pytest.fixture(autouse=True)
def _typed_plugin(toy, install):
    source = """
        import pathlib, typing
        from toy_plugin import ToyStrategy
        class Inner(distcore.Options):
            name: str = "inner"
        class TypedOptions(distcore.Options):
            text: str | None = None
            labels: dict[str, str | bool] = {}
            names: tuple[str, ...] = ()
            inner: list[Inner] = []
            folder: pathlib.Path | None = None
            rate: float | str = 0.5
            count: int = 3
            extra: dict[str, typing.Any] = {}
        class Typed(ToyStrategy):
            name, Options = "typed", TypedOptions
        distcore_strategies = distcore.hookimpl(lambda: [Typed])
    """
    install("typed", source)


def plan(*files, settings=()):
    for number, text in enumerate(files):
        Path(str(number)).write_text(text)
    return examine([str(number) for number in range(len(files))], parse_settings(settings)).require_plan()


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_variable_is_as_typed_however_it_is_reached(text):
    file = f"env.A: {text}\nenv:\n  <<: {{B: &b {text}}}\n  C: *b\n  D: {text}"
    assert plan(file, settings=[f"env.E={text}", f"env={{F: {text}}}"]).env == dict.fromkeys("ABCDEF", text)


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_text_option_is_as_typed_here_and_on_the_ranks(text):
    resolved = plan(
        f"typed: {{names: [{text}], inner: [{{name: {text}}}], folder: {text}}}", settings=[f"typed.text={text}"]
    )
    on_a_rank = distcore.get_strategy(config=json.loads(resolved.config.to_json())).plan
    for options in (resolved.options, on_a_rank.options):
        assert options.text == text
        assert options.names == (text,)
        assert options.inner[0].name == text
        assert str(options.folder) == text


@pytest.mark.parametrize(
    ("name", "text"),
    [("job.json", '{"env": {"A": 1.10}, "typed": {"text": 1.10}}'), ("job.toml", "env.A = 1.10\ntyped.text = 1.10")],
)
def test_json_and_toml_keep_a_trailing_zero(name, text):
    Path(name).write_text(text)
    resolved = examine([name], {}).require_plan()
    assert resolved.env["A"] == "1.10"
    assert resolved.options.text == "1.10"


def test_an_option_that_takes_a_number_or_a_boolean_gets_a_plain_one():
    options = plan("typed: {rate: 1e-4, count: 1_000, extra: {lr: 1.10}, labels: {a: true, b: 1.10}}").options
    values = [options.rate, options.count, options.extra["lr"], *options.labels.values()]
    assert [(type(value), value) for value in values] == [
        (float, 1e-4),
        (int, 1000),
        (float, 1.1),
        (bool, True),
        (str, "1.10"),
    ]


BASE = """
backend: typed
parallel: {zero_stage: 3, model_parallel: 2}
env: {A: x, B: y}
typed: {count: 9, labels: {a: b, c: d}, extra: {e: 1}}
"""


@pytest.mark.parametrize(
    ("key", "read", "expected"),
    [
        ("parallel", lambda resolved: (resolved.parallel.zero_stage, resolved.world_size), (0, 1)),
        ("parallel.tensor_parallel", lambda resolved: (resolved.parallel.zero_stage, resolved.world_size), (3, 1)),
        ("env", lambda resolved: resolved.env, {}),
        ("env.A", lambda resolved: resolved.env, {"B": "y"}),
        ("env.OTHER", lambda resolved: resolved.env, {"A": "x", "B": "y"}),
        ("typed", lambda resolved: (resolved.options.count, resolved.options.labels), (3, {})),
        ("typed.count", lambda resolved: resolved.options.count, 3),
        ("typed.rate", lambda resolved: resolved.options.rate, 0.5),
        ("typed.labels.a", lambda resolved: resolved.options.labels, {"c": "d"}),
        ("typed.extra.e", lambda resolved: resolved.options.extra, {}),
    ],
)
def test_null_resets_a_key_or_a_section(key, read, expected):
    assert read(plan(BASE, f"{key}: null")) == expected
    assert read(plan(BASE, json.dumps({key: None}))) == expected
    assert read(plan(BASE, settings=[f"{key}=null"])) == expected


def test_flags_apply_in_their_order():
    parallel = plan(BASE, settings=["parallel=null", "parallel.zero_stage=1"]).parallel
    assert parallel.zero_stage == 1
    assert parallel.model_parallel == 1
    assert plan(BASE, settings=["parallel.zero_stage=1", "parallel=null"]).parallel.zero_stage == 0


def test_a_section_whose_keys_are_commented_out_resets_nothing():
    assert plan(BASE, "parallel:\n  # zero_stage: 1\nenv:\ntyped:").config == plan(BASE).config


def test_a_blank_variable_is_refused_and_a_quoted_null_is_text():
    assert plan('env: {A: "null", B: ""}').env == {"A": "null", "B": ""}
    with pytest.raises(distcore.ConfigError, match="null unsets it"):
        plan("env:\n  A:")


@pytest.mark.parametrize(
    "config",
    [
        {"batch.global_size": 8, "batch": {"global_size": 16}},
        {"typed.labels": {"a": "x"}, "typed.labels.a": "y"},
        {"typed.labels": "x", "typed.labels.a": "y"},
    ],
)
def test_a_key_that_is_both_dotted_and_nested(config):
    Path("job.json").write_text(json.dumps(config))
    assert [(finding.severity, finding.code, finding.line) for finding in distcore.check("job.json")] == [
        ("error", "repeated-key", 1)
    ]
    assert [(finding.severity, finding.code) for finding in distcore.check(config)] == [("warning", "repeated-key")]
    assert distcore.check({"batch.global_size": 8, "batch": {"micro_size": 8}}) == []
