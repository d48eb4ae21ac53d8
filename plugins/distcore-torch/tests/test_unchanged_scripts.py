"""Scripts that never import distcore are watched, and the Trainer's callback saves, stops and resumes."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest

pytestmark = pytest.mark.framework
WATCHED = ("run", "-n", 2, "--backend", "torch", "--preload", "torch._dynamo")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_hang_is_diagnosed_and_the_restart_is_accounted_for(cli, scripts):
    done = cli(*WATCHED, "--hang-timeout", 4, "--max-restarts", 1, scripts / "unchanged.py", "hang")
    assert re.search(
        r"no progress for \d+ s after step 8: the other ranks wait for rank 1 on \S+\n"
        r"  rank 1 on \S+ after step 8, in no collective\n(    .*\n)*    File .* in read_shard\n"
        r"  rank 0 on \S+ after step 8, waiting in gloo:all_reduce",
        done.stderr,
    ), done.stderr
    assert re.search(r"with 1 restart:\n(.*\n)*.* stalled\n(.*\n)*.* 5 step\(s\) that were not saved", done.stderr)
    assert done.stdout.count("finished") == 2


def test_an_evaluation_and_a_save_are_no_hang(cli, scripts):
    """Each takes twice the timeout, on one rank."""
    done = cli(*WATCHED, "--hang-timeout", 3, scripts / "unchanged.py", "slow work")
    assert done.stdout.count("finished") == 2


def test_a_slow_rank_is_named(scripts, tmp_path, until):
    log = tmp_path / "log"
    command = [sys.executable, "-m", "distcore", *map(str, WATCHED), scripts / "unchanged.py", "slow rank"]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as job:
        try:
            until(lambda: "distcore: " in log.read_text(), 200)
        finally:
            job.terminate()
    assert re.findall(r"distcore: warning: (rank \d) on \S+ is steadily slower", log.read_text()) == ["rank 1"]


@pytest.mark.parametrize("ending", ["", "torch.optim.SGD([torch.zeros(1)]).step()\nprint('trained')"])
def test_accelerate_ranks_that_each_run_alone_fail_the_job(cli, tmp_path, ending):
    (tmp_path / "train.py").write_text(f"import accelerate, torch\naccelerate.Accelerator()\n{ending}")
    (tmp_path / "fsdp.yaml").write_text("distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_version: 2}")
    done = cli("run", "-c", "fsdp.yaml", "--preload", "accelerate", "train.py", code=1)
    assert re.search("distcore: rank .*runs as a one-process job.*ACCELERATE_USE_CPU", done.stderr, re.DOTALL)
    assert "trained" not in done.stdout


def test_a_trainer_gets_the_same_weights_through_a_hang_a_restart_and_a_preemption(cli, scripts, tmp_path):
    import torch

    from distcore_torch.huggingface import last_checkpoint

    if version("transformers").startswith("5.17."):
        pytest.skip("this Trainer cannot load its own checkpoint on several CPU ranks")
    run = (
        "run",
        "-n",
        2,
        "--backend",
        "torch",
        "--preload",
        "transformers.trainer,transformers.models.gpt2.modeling_gpt2",
    )
    flags = ("--hang-timeout", 5, "--max-restarts", 1, scripts / "trainer.py")
    cli(*run, scripts / "trainer.py", "undisturbed")

    stopped = cli(*run, *flags, "out", "faults", env={"DISTCORE_STOPPED_CODE": "75"}, code=75)
    assert "after step 4: the other ranks wait for rank 1" in stopped.stderr
    assert re.findall(r"starting at step (\d+)", stopped.stdout) == ["0", "3"]
    assert "stopped by a signal, and saved step 7" in stopped.stderr
    assert not (tmp_path / "out/finished.pt").exists()

    # A kill leaves the first of these before the main rank has finished a save, and the second before the others have.
    (tmp_path / "out/checkpoint-8").mkdir()
    (tmp_path / "out/checkpoint-9").mkdir()
    (tmp_path / "out/checkpoint-9/trainer_state.json").write_text("{}")
    (tmp_path / "out/_checkpoint-9.incomplete").touch()
    assert "starting at step 7" in cli(*run, *flags, "out", "faults").stdout
    torch.testing.assert_close(torch.load("out/finished.pt"), torch.load("undisturbed/finished.pt"), rtol=0, atol=1e-6)

    # As after a kill between the last step and the script's end.
    assert "starting at step 10" in cli(*run, *flags, "out").stdout
    torch.testing.assert_close(torch.load("out/finished.pt"), torch.load("undisturbed/finished.pt"), rtol=0, atol=1e-6)
    assert last_checkpoint("out") == "out/checkpoint-10"


def test_a_restarted_trainer_that_does_not_resume_is_refused(tmp_path, monkeypatch):
    import transformers

    import distcore
    from distcore_torch.huggingface import DistcoreCallback

    (tmp_path / "checkpoint-3").mkdir()
    (tmp_path / "checkpoint-3/trainer_state.json").write_text("{}")
    arguments = transformers.TrainingArguments(output_dir=str(tmp_path), use_cpu=True, report_to="none")
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(distcore.LaunchError, match=r"begins at step 0 .*resume_from_checkpoint"):
        DistcoreCallback().on_train_begin(arguments, transformers.TrainerState(), transformers.TrainerControl())
