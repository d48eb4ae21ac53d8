import email
import json
import re
import shutil
import tarfile
import zipfile

import pytest
from pages import code_blocks

from distcore.interfaces.first_party import first_party

pytestmark = pytest.mark.packaging
MAIN_JOB = ("distcore-torch", "distcore-lightning")


@pytest.mark.parametrize("name", ["distcore", *(f"distcore-{plugin}" for plugin in first_party())])
def test_wheel_and_sdist_are_whole(name, clone, dist, wheel):
    package = name.replace("-", "_")
    project = clone if name == "distcore" else clone / "plugins" / name
    files = {str(path.relative_to(project)) for path in (project / package).rglob("*") if path.is_file()}
    assert f"{package}/py.typed" in files
    with zipfile.ZipFile(wheel(name)) as archive:
        assert {member for member in archive.namelist() if ".dist-info/" not in member} == files
        metadata = email.message_from_bytes(
            archive.read(next(member for member in archive.namelist() if "METADATA" in member))
        )
    for field in ("Summary", "Author", "License-Expression", "License-File", "Requires-Python", "Classifier"):
        assert metadata[field], field
    assert metadata.get_payload().startswith(f"# {name}\n")
    with tarfile.open(next(dist.glob(f"{package}-*.tar.gz"))) as archive:
        assert {member.partition("/")[2] for member in archive.getnames()} >= {*files, "README.md", "LICENSE"}


def test_any_one_plugin_installs_with_only_what_it_declares(venv, wheel):
    venv.pip("install", wheel("distcore"))
    for plugin, facts in first_party().items():
        names = [f"distcore-{needed}" for needed in (*facts.get("needs", ()), plugin)]
        venv.uv("install", "--no-index", *map(wheel, names))
        entries = json.loads(venv("distcore", "plugins", "--json"))["plugins"]
        assert {entry["distribution"]: entry["error"] for entry in entries} == dict.fromkeys(names)
        if facts["kind"] == "backend":
            assert json.loads(venv("distcore", "check", "--json", "--backend", plugin, "-n", 2))["native"]
        venv.uv("uninstall", *names)


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheels", "git"])
def test_the_main_job_runs_outside_the_checkout(venv, clone, wheel, python_with, installer, source):
    venv.borrow(python_with("lightning"))
    if source == "wheels":
        ours = ["--no-index", *map(wheel, ("distcore", *MAIN_JOB))]
    else:
        ours = [f"git+file://{clone}", *(f"git+file://{clone}#subdirectory=plugins/{name}" for name in MAIN_JOB)]
    getattr(venv, installer)("install", *ours)
    assert venv("python", "-c", "import distcore; print(distcore.__file__)").startswith(str(venv.site))
    shutil.copytree(clone / "examples/lightning", venv.folder / "job")
    output = venv("distcore", "run", "-c", "job/digits.yaml", "job/digits.py")
    assert float(re.search(r"accuracy.*?([\d.]+)%", output)[1]) > 90


def test_the_examples_of_the_readme_and_the_concepts_run(venv, clone, wheel, python_with):
    venv.borrow(python_with("lightning"))
    venv.uv("install", "--no-index", *map(wheel, ("distcore", *MAIN_JOB)))
    (venv.folder / "job.yaml").write_text(code_blocks(clone / "README.md", "yaml")[0])
    scripts = [
        *code_blocks(clone / "README.md", "python"),
        "\n".join(code_blocks(clone / "docs/concepts.md", "python")),
    ]
    for name, code in zip(("train.py", "concepts.py"), scripts, strict=True):
        (venv.folder / name).write_text(code)
    shell = "".join(code_blocks(clone / "README.md", "sh"))
    assert "fits in 80.00 GiB" in venv(*re.search(r"^distcore rehearse[^#]*", shell, re.M)[0].split())
    venv("distcore", "run", "-n", 2, "-c", "job.yaml", "train.py")
    assert len(list(venv.folder.glob("ckpt/save-30-*"))) == 1
    assert "bf16" in venv("python", "concepts.py")
