"""The docs' examples work, and their list of findings is complete."""

import ast
import re
import shlex
import subprocess
import sys

import click
import pytest
from pages import PAGES, ROOT, code_blocks

import distcore
from distcore.cli import main
from distcore.interfaces.first_party import first_party
from distcore.interfaces.registry import get_registry


def blocks(language):
    for page in PAGES:
        for number, text in enumerate(code_blocks(page, language)):
            yield pytest.param(text, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("text", list(blocks("yaml")))
def test_each_config_passes_the_check(text, tmp_path):
    (tmp_path / "config").write_text(text)
    assert [str(finding) for finding in distcore.check(tmp_path / "config") if finding.severity == "error"] == []


@pytest.mark.parametrize("text", list(blocks("python")))
def test_each_python_block_uses_real_names(text):
    used = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    assert {node.attr for node in used if getattr(node.value, "id", "") == "distcore"} <= set(distcore.__all__)


@pytest.mark.parametrize("text", list(blocks("sh")))
def test_each_command_has_real_flags(text):
    pattern = rf"\bdistcore ({'|'.join(main.list_commands(None))})\b([^#\n|>]*)"
    for name, words in re.findall(pattern, text.replace("\\\n", " ")):
        context = click.Context(main, **main.context_settings)
        main.get_command(context, name).make_context(name, shlex.split(words), parent=context)


@pytest.mark.slow  # so that it is left out where the oldest click and pydantic would word things differently
def test_the_generated_reference_is_current():
    # In a process of its own, as the generator runs: a command that has parsed arguments gives another help text.
    code = (
        "import pathlib, runpy, sys; refreshed = runpy.run_path(sys.argv[1])['refreshed']\n"
        "texts = {page: pathlib.Path(page).read_text(encoding='utf-8') for page in sys.argv[2:]}\n"
        "print(*(page for page, text in texts.items() if refreshed(text) != text))"
    )
    command = [sys.executable, "-c", code, ROOT / "docs/generate.py", *PAGES]
    stale = subprocess.check_output(command, text=True).split()
    assert stale == [], "run ./nox -s reference"


def test_every_command_and_section_has_its_reference():
    requested = set(re.findall(r"^<!-- (\w+): (\S+) -->$", "".join(page.read_text() for page in PAGES), re.M))
    owners = [*get_registry().classes("strategies"), *get_registry().classes("targets")]
    needed = {("command", name) for name in main.list_commands(None)}
    needed |= {("options", owner.name) for owner in owners if owner.Options}
    assert needed - requested == set()


def test_the_paths_that_the_docs_name_exist():
    pattern = r"(?<![\w/-])((?:examples|benchmarks|plugins)/[\w./-]*\w)"
    named = {path for page in PAGES for path in re.findall(pattern, page.read_text()) if "NAME" not in path}
    assert [path for path in sorted(named) if not (ROOT / path).exists()] == []


def test_no_install_command_asks_an_index_for_one_of_our_names():
    for page in (*PAGES, *ROOT.glob("plugins/*/README.md")):
        for command in re.findall(r"pip install ([^`#\n]*plugins/[^`#\n]*)", page.read_text()):
            if not command.startswith('"git+'):
                named = re.findall(r"\./plugins/distcore-(\w+)", command)
                needed = {plugin for name in named for plugin in first_party()[name].get("needs", ())}
                assert (command.split()[0], needed - set(named)) == (".", set()), f"{page}: {command}"


def test_the_concepts_need_no_framework_until_setup():
    code = code_blocks(ROOT / "docs/concepts.md", "python")
    done = subprocess.run([sys.executable, "-c", "\n".join(code)], capture_output=True, text=True)
    assert "bf16" in done.stdout
    assert "the torch backend needs torch, which is not installed" in done.stderr


def test_every_finding_code_is_listed():
    call = r'(?:\.error|\.warning|refusal|_refuse|severity)\(\s*"([a-z][a-z0-9-]*)",'
    pattern = call + r'|(?<![\w-])code="([a-z][a-z0-9-]*)"'
    sources = [*ROOT.glob("distcore/**/*.py"), *ROOT.glob("plugins/*/distcore_*/**/*.py")]
    codes = {first or second for path in sources for first, second in re.findall(pattern, path.read_text())}
    listed = set(re.findall(r"`([a-z0-9-]+)`", (ROOT / "docs/findings.md").read_text()))
    assert len(codes) > 30
    assert codes - listed == set()
