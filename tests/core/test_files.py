"""Files as people save them, malicious files, and fuzzed input."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import distcore
from distcore.api import examine
from distcore.resolve.read import parse_settings
from distcore.resolve.syntax import parse_text

CLEAN = {"precision": "bf16", "gradient_clipping": 0.0001, "parallel": {"model_parallel": 4, "offload": "none"}}
TEXTS = {
    "yaml": "# a job\nprecision: bf16\ngradient_clipping: 0.0001\nparallel:\n  model_parallel: 4\n  offload: none\n",
    "loose-yaml": '---\nprecision: BF16-mixed\ngradient_clipping: 1e-4\nparallel: {model_parallel: "4", offload: no}\nbatch:\n',
    "merged-yaml": "precision: bf16\ngradient_clipping: 1.e-4\nparallel:\n  <<: {offload: cpu, model_parallel: 4}\n  offload: false",
    "flow-yaml": "{\n precision: bf16, gradient_clipping: 0.0001, parallel: {model_parallel: 4, offload: off}}",
    "json": json.dumps(CLEAN, indent="\t"),
    "one-line-json": json.dumps(CLEAN),
    "loose-json": '// a job\n{"precision": "bf16", /* "x": 1, */ "gradient_clipping": 1e-4, # small\n'
    '"parallel": {"model_parallel": 4.0, "offload": "none",},\n}',
    "toml": '# a job\nprecision = "bf16"\ngradient_clipping = 1e-4\n\n[parallel]\nmodel_parallel = 4\noffload = "none"\n',
}


def refusal(content, name="config"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (finding,) = distcore.check(name)
    assert finding.severity == "error"
    assert finding.file == name
    assert finding.hint
    return finding


@pytest.mark.parametrize("style", TEXTS)
def test_any_way_of_saving_gives_the_clean_result(style):
    extension = style.rpartition("-")[2]
    for name in (f"job.{extension}", f"JOB.{extension.upper()}"):
        for encoding in ("utf-8", "utf-8-sig"):
            for newline in ("\n", "\r\n", "\r"):
                Path(name).write_bytes(TEXTS[style].replace("\n", newline).encode(encoding))
                assert examine([name], {}).require_plan().config == distcore.Config(**CLEAN)


@pytest.mark.parametrize("style", ["yaml", "json", "one-line-json"])
def test_a_file_with_another_extension_is_yaml_which_includes_plain_json(style):
    Path("job.txt").write_text(TEXTS[style])
    assert examine(["job.txt"], {}).require_plan().config == distcore.Config(**CLEAN)


@pytest.mark.parametrize(
    ("style", "name"),
    [("yaml", "job.json"), ("yaml", "job.toml"), ("toml", "job.yaml"), ("toml", "job"), ("loose-json", "job.txt")],
)
def test_a_misnamed_file_is_told_how_names_are_read(style, name):
    assert "ends in .json or .toml" in refusal(TEXTS[style], name).hint


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("syntax", ["yaml", "json", "toml"])
def test_another_encoding_is_named(syntax, encoding):
    comment = "# caf\xe9\n" if encoding == "cp1252" else ""
    finding = refusal((comment + TEXTS[syntax]).encode(encoding), f"job.{syntax}")
    assert finding.code == "not-text"
    assert "save it as UTF-8" in finding.hint


@pytest.mark.parametrize("name", ["job.yaml", "job.json", "job.toml"])
@pytest.mark.parametrize("text", ["", "\n\n", "# nothing yet\n"])
def test_an_empty_file_means_the_defaults_with_a_warning(name, text):
    Path(name).write_text(text)
    assert examine([name], {}).require_plan().config == distcore.Config()
    (finding,) = distcore.check(name)
    assert finding.severity == "warning"
    assert finding.code == "empty-file"
    assert finding.file == name


@pytest.mark.parametrize("text", ["{}", "parallel:\nenv:\n"])
def test_an_empty_section_means_the_defaults(text):
    Path("job.yaml").write_text(text)
    assert examine(["job.yaml"], {}).require_plan().config == distcore.Config()
    assert distcore.check("job.yaml") == []


@pytest.mark.parametrize(
    ("name", "text", "syntax"),
    [
        ("job.toml", "precision bf16", "TOML"),
        ("job.TOML", "[parallel\nzero_stage = 1", "TOML"),
        ("job.json", "{precision: [bf16}", "JSON"),
        ("job.yml", '{"precision": [bf16}', "YAML"),
        ("job", "precision: [bf16", "YAML"),
    ],
)
def test_a_known_extension_chooses_the_syntax(name, text, syntax):
    assert refusal(text, name).message.startswith(f"not valid {syntax}")


def test_yaml_may_look_like_json():
    Path("job.yaml").write_text('{"precision": bf16}')
    assert examine(["job.yaml"], {}).require_plan().precision == "bf16"


@pytest.mark.parametrize("space", ["\xa0", "\u3000", "\u2003", "\u200b"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.yaml", "toy_batch: 8\nextra:\n__a: 1"),
        ("job.yaml", "env:\n  A: x\n _B: y"),
        ("job.yaml", "\nparallel:\n  zero_stage:_1"),
        ("job.json", '\n{\n__"env": {}}'),
        ("job.json", '\n{\n"env":_{}}'),
        ("job.toml", "\n[parallel]\nzero_stage =_1"),
    ],
)
def test_a_special_space_is_named_with_its_line(toy, name, text, space):
    finding = refusal(re.sub(r"(?<![a-z])_", space, text), name)
    assert finding.code == "syntax"
    assert finding.line == 3
    assert "non-breaking space" in finding.message


@pytest.mark.parametrize("syntax", ["yaml", "json", "toml"])
def test_a_pasted_code_fence_is_named(syntax):
    finding = refusal(f"\n```{syntax}\n{TEXTS[syntax]}\n```\n", f"job.{syntax}")
    assert finding.line == 2
    assert "```" in finding.hint


@pytest.mark.parametrize("text", ["env:\n  - A=b", "env:\n  A=b\n  C=d"])
def test_variables_in_the_style_of_a_shell_are_shown_the_right_form(text):
    assert "NAME: value" in refusal(text).hint


def test_a_special_space_in_a_value_is_text():
    assert parse_text("a: |\n  \xa0x\nb: y\xa0z", "yaml").data == {"a": "\xa0x\n", "b": "y\xa0z"}


@pytest.mark.parametrize(
    ("syntax", "text"), [("yaml", "slurm:\n  time: 12:00:00"), ("toml", "[slurm]\ntime = 12:00:00")]
)
def test_an_unquoted_time_stays_text(syntax, text):
    assert parse_text(text, syntax).data == {"slurm": {"time": "12:00:00"}}


def test_comment_marks_inside_json_strings_are_text():
    data = {"a": 'hdfs://x/*y*/#z,]"', "b": ["\\"]}
    assert parse_text(json.dumps(data), "json").data == data


UNREADABLE = {
    "yaml": [
        ("precision: bf16\nprecision: fp16", "repeated-key", 2),
        ("parallel:\n\tzero_stage: 1", "syntax", 2),
        ("precision: bf16\n---\nprecision: fp16", "syntax", 3),
        ("a: &a [*a]", "syntax", 1),
        ("backend: !!python/object/apply:os.system [touch pwned]", "yaml-tag", 1),
        (b"\xef\xbb\xbf#\nbackend: caf\xe9", "not-text", 2),
        (b"\x7fELF\x02\x01\x00\x00", "not-text", None),
        ("- 1\n- 2", "unrecognised-format", None),
        ("#" * (1024 * 1024 + 1), "file-too-large", None),
        ("a: " + "[" * 100_000, "too-complex", None),
        (
            "a0: &a0 [1, 2]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)),
            "too-complex",
            None,
        ),
    ],
    "json": [
        ('{"parallel": {\n"zero_stage": 1,\n"zero_stage": 2}}', "repeated-key", 3),
        ('{\n"a": 1,\n"b": BATCH_SIZE\n}', "syntax", 3),
        ('{"a":' * 100_000, "too-complex", None),
    ],
    "toml": [
        ('precision = "bf16"\nprecision = "fp16"\n', "syntax", 2),
        ("a = " + "[" * 100_000, "too-complex", None),
        ("a" + ".a" * 100_000 + " = 1", "too-complex", None),
    ],
}


@pytest.mark.parametrize(
    ("syntax", "content", "code", "line"),
    [(syntax, *case) for syntax, cases in UNREADABLE.items() for case in cases],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_read_names_its_cause(syntax, content, code, line):
    finding = refusal(content, f"job.{syntax}")
    assert finding.code == code
    assert finding.line == line
    assert not Path("pwned").exists()


@pytest.mark.parametrize("path", ["missing.yaml", ".", "nul\0"])
def test_a_path_that_is_no_file(path):
    assert [finding.code for finding in distcore.check(path)] == ["unreadable-file"]


def test_a_mapping_that_holds_itself():
    config = {}
    config["env"] = config
    assert [finding.code for finding in distcore.check(config)] == ["too-complex"]


WORDS = "version backend strategy parallel batch precision gradient_clipping resources env toy slurm zero_stage nodes"
WORDS += " data_parallel tensor_parallel optimizer_shard shard_size global_size auto tuning servers toy_batch toyqueue"
words = st.sampled_from(WORDS.split())
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | words
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4))
marks = st.sampled_from(
    [*"{}[]:,-&*!|>'\"#%@`=?.\\\n\t ", ": ", "\n  ", "<<", "---", "1", "\\ud800", "/*", "%YAML 1.9"]
)
random_syntax = st.lists(words | marks | st.text(max_size=2), max_size=25).map("".join)


@pytest.mark.slow
@given(config=st.dictionaries(words, values, max_size=5))
def test_fuzzed_mappings_give_only_findings(toy, config):
    assert all(finding.message and finding.code != "plugin-failed" for finding in distcore.check(config))


@given(text=random_syntax)
def test_fuzzed_files_and_flags_raise_only_our_errors(text):
    for name in ("fuzz.yaml", "fuzz.json", "fuzz.toml"):
        Path(name).write_bytes(text.encode(errors="replace"))
        assert all(finding.file == name for finding in distcore.check(name))
    for setting in (text, f"parallel={text}"):
        with contextlib.suppress(distcore.DistcoreError):
            examine([], parse_settings([setting]))


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9999, 9999) | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
)


@given(value=plain_values)
def test_yaml_reads_back_what_the_library_writes(value):
    with open("written", "w") as file:
        YAML(typ="safe").dump({"a": value, "again": value}, file)
    assert parse_text(Path("written").read_text(), "yaml").data == {"a": value, "again": value}


def test_thousands_of_unknown_keys_are_each_reported():
    keys = [f"k{n}" for n in range(5000)]
    findings = distcore.check({"parallel": dict.fromkeys(keys, 1)} | dict.fromkeys(keys, 1))
    assert [finding.key for finding in findings] == [*(f"parallel.{key}" for key in keys), *keys]
