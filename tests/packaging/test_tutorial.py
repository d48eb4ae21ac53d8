"""The tutorial works as printed, in a virtualenv that has only what its own install line gives."""

import re
import sys

from pages import code_blocks


def test_the_tutorial(venv, clone):
    page = clone / "docs/tutorial.md"
    for text in code_blocks(page, "python", "yaml"):
        (venv.folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    install, *commands = code_blocks(page, "sh")
    # The constraints only choose which release of torch is installed.
    pip = f'"{sys.executable}" -m pip --python "{venv.python}" install --constraint tests/constraints.txt'
    venv("sh", "-ec", f'cd "{clone}"; {install.replace("pip install", pip)}')

    run, checkpoint, check, rehearse, verify, submit = (venv("sh", "-ec", command) for command in commands)
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", run)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 3
    assert "Speller" in checkpoint
    assert (venv.folder / "weights.safetensors").stat().st_size > 400_000
    assert "accumulation 1" in check
    assert "fits in 16.00 GiB" in rehearse
    assert "Verified" in verify
    assert "#SBATCH --nodes=2" in submit
