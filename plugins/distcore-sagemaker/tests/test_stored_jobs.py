"""A queued job, or a spot job that restarts, may meet a newer image. ``released/`` holds requests from release 0.1."""

import json
from pathlib import Path

import pytest

from distcore_sagemaker.payload import Payload

SNAPSHOT = "/tmp/distcore-snapshot-c12280974a7efcb6b681"


@pytest.mark.parametrize(
    ("version", "folder", "script"), [(1, None, "train.py"), (2, SNAPSHOT, f"{SNAPSHOT}/train.py")]
)
def test_a_released_payload_opens_whole(version, folder, script):
    stored = json.loads((Path(__file__).parent / f"released/hyperparameters-{version}.json").read_text())
    payload = Payload.from_hyperparameters(stored)
    assert payload.script_command("python") == ["python", "-u", script, "--lr", "0.1"]
    assert payload.launcher_flags == ["--grace=110"]
    assert payload.snapshot_folder == folder
    assert not payload.uses_toolkit
    assert json.loads(payload.config)["env"] == {"LONG": "x" * 2600}
