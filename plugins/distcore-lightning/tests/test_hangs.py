"""The launcher names the rank at fault in a Trainer's script that does nothing to help it."""

import re

import pytest

pytestmark = pytest.mark.framework

# Rank 1 hangs in the first attempt, and raises in the second.
SCRIPT = """
import os, time
import pytorch_lightning as pl, torch, distcore

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if self.global_step == 3 and self.global_rank == 1:
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
                raise ValueError("the real cause")
            time.sleep(600)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
trainer = pl.Trainer(**distcore.get_strategy("lightning").trainer_kwargs(), max_epochs=1, **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4))
""".lstrip()


def test_a_hang_and_an_exception_are_traced_to_their_rank(cli, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ("-n", 2, "--preload", "pytorch_lightning", "--hang-timeout", 4, "--max-restarts", 1)
    stderr = cli("run", *flags, "train.py", cwd=tmp_path, code=1).stderr
    first, _, second = stderr.partition("distcore: restart 1 of 1")
    line = 1 + SCRIPT.splitlines().index("            time.sleep(600)")
    assert re.search(
        r"no progress for \d+ s after step 3: the other ranks wait for rank 1 on \S+\n"
        r"  rank 1 on \S+ after step 3, in no collective\n"
        rf'(    .*\n)*    File ".*train.py", line {line}, in training_step\n'
        r"  rank 0 on \S+ after step 3, waiting in gloo:all_reduce",
        first,
    ), stderr
    assert re.search(r"distcore: rank 1 on .*(\n  \| .*)*ValueError: the real cause\n", second), stderr
