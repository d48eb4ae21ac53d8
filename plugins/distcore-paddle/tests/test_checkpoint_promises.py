from pathlib import Path

import checkpoint_promises
import pytest


@pytest.mark.framework
def test_checkpoints_keep_their_promises(cli, tmp_path):
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    checkpoint_promises.check(cli, "paddle", adapter, tmp_path)
