"""Other people's plugins, really installed."""

import json
import re
from pathlib import Path

import pytest

import distcore

pytestmark = pytest.mark.packaging
INSTALL = ("pip", "install", "--no-index", "--no-build-isolation")


@pytest.mark.parametrize("kind", ["backend", "environment", "target"])
def test_a_new_plugin_installs_is_found_and_passes_its_suite_untouched(with_core, kind):
    with_core("distcore", "new-plugin", "my-own", "--kind", kind)
    assert '"distcore>=0.2,<0.3"' in (with_core.folder / "distcore-my-own/pyproject.toml").read_text()
    with_core(*INSTALL, "./distcore-my-own")
    (entry,) = json.loads(with_core("distcore", "plugins", "--json"))["plugins"]
    assert entry["name"] == "my-own"
    assert entry["error"] is None
    assert list(entry["provides"].values()) == [["my-own"]]
    assert re.search(r"=+ \d+ passed in", with_core("pytest", "-W", "error", "distcore-my-own"))
    if kind == "target":
        script = "import os, sys\nopen('rank' + os.environ['RANK'], 'w').write(sys.argv[1])\n"
        (with_core.folder / "train.py").write_text(script)
        job = ("--nodes", 2, "-n", 1, "--set", f"my-own.port={distcore.free_port()}", "train.py", "it's $HOME")
        with_core("distcore", "submit", "--to", "my-own", "--wait", *job)
        assert [path.read_text() for path in with_core.folder.glob("rank?")] == ["it's $HOME"] * 2


def test_the_plugin_tutorial(with_core):
    page = (Path(__file__).parents[2] / "docs/plugin-tutorial.md").read_text()
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            (with_core.folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
        else:
            output = with_core("sh", "-ec", text)
    assert "8 passed" in output
    assert re.search(r"global_rank +3 +from JSM_NAMESPACE_RANK\n.*main_address +gpu07", output, re.S)


def test_mistakes_are_shown_and_harm_no_other_plugin(with_core):
    mistakes = {
        "correct": ("", "", None),
        "crashes": ("import socket", "import no_such_driver", "no_such_driver"),
        "raises": ("return [RaisesStrategy]", "raise RuntimeError('in the hook')", "in the hook"),
        "misspelt": ("def distcore_strategies", "def distcore_strategys", "did you mean 'distcore_strategies'"),
        "twin": ("", "", "claimed by distcore-rival .* and distcore-twin"),
        "rival": ('name = "rival"', 'name = "twin"', "claimed by distcore-rival .* and distcore-twin"),
        "newer": ("", "", "needs distcore>=9.1.*upgrade distcore"),
    }
    for name, (old, new, _) in mistakes.items():
        with_core("distcore", "new-plugin", name, "--kind", "backend")
        module = with_core.folder / f"distcore-{name}/distcore_{name}/__init__.py"
        module.write_text(module.read_text().replace(old, new))
    project = with_core.folder / "distcore-newer/pyproject.toml"
    project.write_text(project.read_text().replace(">=0.2,<0.3", ">=9.1,<10"))
    with_core(*INSTALL, "--no-deps", *(f"./distcore-{name}" for name in mistakes))

    errors = {
        entry["name"]: entry["error"] for entry in json.loads(with_core("distcore", "plugins", "--json"))["plugins"]
    }
    assert set(errors) == set(mistakes)
    assert errors["correct"] is None
    with_core("distcore", "check", "--backend", "correct")
    for name in mistakes.keys() - {"correct"}:
        assert re.search(mistakes[name][2], errors[name])
        assert errors[name] in with_core("distcore", "check", "--backend", name.replace("rival", "twin"), code=1)
