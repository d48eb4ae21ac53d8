"""What release 0.1 stored opens whole, and trains on. The files in released/ are never written again.

``engine`` is from stored_run.py on two ranks.
"""

from pathlib import Path

import pytest
import stored_run

pytestmark = pytest.mark.framework


def test_an_engines_checkpoint_goes_on_as_the_run_that_wrote_it_did(cli, tmp_path):
    stored_run.check_resumes(cli, "mindspore", 2, Path(__file__).parent, tmp_path)
