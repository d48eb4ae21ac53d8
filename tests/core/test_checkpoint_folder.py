"""A checkpoint's folder: whose it is, what is kept, kills, races, odd file systems, and stored code."""

import argparse
import collections
import errno
import itertools
import json
import math
import os
import pickle
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest
from toy_checkpoints import Toy, check_kills, check_race, is_killed, steps_in

import distcore
from distcore.training import pickles
from distcore.training.checkpoint import checksums, commit, sharing
from distcore.training.checkpoint.storage import locate

WRITES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def run_of(path, steps, **options):
    engine = Toy()
    for step in range(1, steps + 1):
        engine.weight = float(step)
        engine.save(path, step, **options)
    return engine


def files_in(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_keep_is_two_and_then_what_the_folder_last_had(tmp_path):
    run_of(tmp_path / "default", 4)
    assert steps_in(tmp_path / "default") == [3, 4]
    run_of(tmp_path / "five", 6, keep=5)
    resumed = Toy()
    resumed.load(tmp_path / "five")
    resumed.save(tmp_path / "five", 7)
    assert steps_in(tmp_path / "five") == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("wait", [True, False])
def test_another_runs_folder_is_refused_and_neither_loses_its_work(tmp_path, wait):
    owner = run_of(tmp_path, 3)
    before = files_in(tmp_path)
    with pytest.raises(distcore.DistcoreError, match=r"another run's.*overwrite=True") as refusal:
        Toy(9.0).save(tmp_path, 50, wait=wait)
    assert before.items() <= files_in(tmp_path).items()
    (rescued,) = tmp_path.glob("refused-50-*")
    assert str(rescued) in str(refusal.value)
    assert Toy().load(tmp_path) == 3
    owner.save(tmp_path, 4, keep=1)
    assert Toy().load(rescued) == 50


def test_a_second_engine_is_refused_the_empty_folder_that_one_has_started_in(tmp_path):
    generator = Toy()
    for _ in range(2):
        assert generator.load(tmp_path / "run", missing_ok=True) is None
    with pytest.raises(distcore.DistcoreError, match="another Engine of this job has started afresh there"):
        Toy().load(tmp_path / "other/../run", missing_ok=True)
    assert Toy(trains=False).load(tmp_path / "run", missing_ok=True) is None
    generator.save(tmp_path / "run", 1)
    assert Toy().load(tmp_path / "run", missing_ok=True) == 1


def test_an_empty_folder_is_free_again_once_its_engine_is_dropped_or_its_job_has_ended(tmp_path):
    Toy().load(tmp_path, missing_ok=True)
    ended = Toy()
    assert ended.load(tmp_path, missing_ok=True) is None
    ended.strategy.is_set_up = False
    assert Toy().load(tmp_path, missing_ok=True) is None


def test_overwrite_leaves_none_of_the_other_run_to_fall_back_on(tmp_path):
    run_of(tmp_path, 9)
    run_of(tmp_path, 1, overwrite=True)
    assert steps_in(tmp_path) == [1]
    run_of(tmp_path, 3, overwrite=True)
    assert steps_in(tmp_path) == [2, 3]


def test_an_engine_for_inference_does_not_own_the_run_that_it_loads(tmp_path):
    run_of(tmp_path, 2)
    average = Toy(trains=False)
    average.load(tmp_path)
    with pytest.raises(distcore.DistcoreError, match="another Engine's"):
        average.save(tmp_path, 3)


def test_loading_one_save_gives_no_right_to_later_ones(tmp_path):
    run_of(tmp_path, 3, keep=3)
    engine = Toy()
    engine.load(next(tmp_path.glob("save-2-*")))
    with pytest.raises(distcore.DistcoreError, match=r"it holds save-3-\w+, which is later than the save that"):
        engine.save(tmp_path, 3)
    engine.load(next(tmp_path.glob("save-3-*")))
    engine.save(tmp_path, 4)
    assert steps_in(tmp_path) == [2, 3, 4]


def test_a_resumed_run_goes_on_in_its_other_folders(tmp_path):
    run_of(tmp_path / "latest", 2).save(tmp_path / "best", 3)
    for step in (4, 5):
        resumed = Toy()
        resumed.load(tmp_path / "latest")
        resumed.save(tmp_path / "best", step).save(tmp_path / "latest", step)
    assert steps_in(tmp_path / "best") == [4, 5]


def test_runs_that_branch_from_one_save_do_not_replace_each_other_or_its_successors(tmp_path):
    run_of(tmp_path / "trunk", 2)
    shutil.copytree(next(tmp_path.glob("trunk/save-1-*")), tmp_path / "copy")
    first = Toy()
    second = Toy()
    for branch in (first, second):
        branch.load(tmp_path / "copy")
    first.save(tmp_path / "tuned", 5)
    for folder, cause in (("tuned", "another run's"), ("trunk", "later than the save")):
        with pytest.raises(distcore.DistcoreError, match=cause):
            second.save(tmp_path / folder, 5)


def test_the_newest_save_is_the_last_one_written_whatever_the_clocks_say(tmp_path, monkeypatch):
    engine = run_of(tmp_path, 5)
    monkeypatch.setattr("time.time", lambda: 0.0)
    engine.save(tmp_path, 2)
    assert Toy().load(tmp_path) == 2


def test_weights_that_are_no_longer_finite_push_out_no_save(tmp_path):
    engine = run_of(tmp_path, 1, keep=1)
    engine.weight = math.nan
    with pytest.raises(distcore.DistcoreError, match="weight is no longer finite"):
        engine.save(tmp_path, 2, overwrite=True)
    assert steps_in(tmp_path) == [1]


def test_a_weight_that_was_never_finite_is_saved(tmp_path):
    mask = Toy(-math.inf).save(tmp_path, 1).save(tmp_path, 2)
    assert steps_in(tmp_path) == [1, 2]
    assert "weight holds NaN or infinity" in mask.warnings[0]


def test_a_changed_setting_is_refused(tmp_path):
    run_of(tmp_path, 1)
    with pytest.raises(distcore.DistcoreError, match=r"its learning rate is 0\.1, and this job's is 0\.5"):
        Toy(rate=0.5).load(tmp_path)


def test_missing_ok_starts_afresh_only_where_nothing_was_saved(tmp_path):
    engine = run_of(tmp_path / "runs/first/ckpt", 1)
    engine.checkpoints.export(tmp_path / "exported", None)
    run_of(tmp_path / "emptied", 1)
    shutil.rmtree(next(tmp_path.glob("emptied/save-*")))
    refused = {
        "runs": "runs/first/ckpt is",
        "exported": "it is an export",
        "exported/model.safetensors": "it is an export",
        "runs/first/ckpt/save-99-deadbeef": "has been deleted",
        "emptied": "has been deleted",
    }
    for name, words in refused.items():
        with pytest.raises(distcore.DistcoreError, match=words):
            Toy().load(tmp_path / name, missing_ok=True)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/train.log").touch()
    before = set(tmp_path.rglob("*"))
    assert Toy().load(tmp_path / "logs", missing_ok=True) is None
    assert Toy().load(tmp_path / "new/run", missing_ok=True) is None
    assert set(tmp_path.rglob("*")) == before


def test_a_failure_in_the_background_does_not_cost_the_next_save(tmp_path):
    engine = run_of(tmp_path, 1)
    outcomes = iter([0, 1])
    engine.while_writing = lambda: 1 / next(outcomes)
    with pytest.warns(distcore.DistcoreWarning, match="in the background has failed"):  # noqa: PT031
        engine.save(tmp_path, 2, wait=False)
        with pytest.raises(distcore.DistcoreError, match="ZeroDivisionError"):
            engine.save(tmp_path, 3, wait=False)
    assert steps_in(tmp_path) == [1, 3]


def kill_at_write(number, kill):
    writes = itertools.count()

    def watch(event, arguments):
        is_write = event in WRITES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and next(writes) == number:
            kill()

    sys.addaudithook(watch)


def test_a_kill_at_any_write_leaves_a_whole_save(tmp_path):
    check_kills(tmp_path, kill_at_write)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_of_two_jobs_that_save_at_once_one_gets_the_folder(tmp_path, is_resumed):
    for attempt in range(10):
        check_race(tmp_path / str(attempt), is_resumed)


def test_a_save_that_another_host_is_writing_is_left_alone_until_it_is_too_old(tmp_path):
    marker = tmp_path / "save-7-0123abcd/writing.00000000-1"
    locate(marker).mark()
    engine = run_of(tmp_path, 1)
    assert steps_in(tmp_path) == [1, 7]
    os.utime(marker, (0, 0))
    engine.save(tmp_path, 2)
    assert steps_in(tmp_path) == [1, 2]


def test_a_save_that_begins_while_another_job_clears_the_folder_is_left_alone(tmp_path, monkeypatch):
    other = tmp_path / "save-7-0123abcd"
    other.mkdir()
    scan = commit.scan

    def scan_and_be_overtaken(path):
        contents = scan(path)
        (other / "writing.00000000-1").touch()
        return contents

    monkeypatch.setattr(commit, "scan", scan_and_be_overtaken)
    run_of(tmp_path, 1)
    assert steps_in(tmp_path) == [1, 7]


def behave_like_mountpoint(root):
    """Mountpoint for S3 renames nothing, has no modes or links, and writes a file once."""

    def watch(event, arguments):
        paths = [os.fspath(path) for path in arguments[:2] if isinstance(path, str | os.PathLike)]
        if not any(path.startswith(str(root)) for path in paths):
            return
        if event == "os.rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        is_rewrite = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and os.path.exists(paths[0])
        if is_rewrite or event in ("os.chmod", "os.link"):
            raise OSError(errno.EPERM, "Operation not permitted")

    sys.addaudithook(watch)


def behave_like_gcsfuse(root):
    """A handle is stale once its file has been renamed, and a folder cannot be renamed."""

    def watch(event, arguments):
        if event == "os.rename":
            handles = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            assert os.path.realpath(arguments[0]) not in handles
            assert not os.path.isdir(arguments[0])

    sys.addaudithook(watch)


def behave_like_sagemaker(root):
    """Its agent puts a marker beside each file that it uploads, and later renames that."""
    is_inside = threading.Lock()

    def watch(event, arguments):
        if event == "open" and is_inside.acquire(blocking=False):
            for file in list(root.rglob("*")):
                if file.suffix == ".sagemaker-uploading":
                    file.rename(file.with_suffix(".sagemaker-uploaded"))
                elif file.is_file() and "sagemaker-" not in file.name:
                    Path(f"{file}.sagemaker-uploading").touch()
            is_inside.release()

    sys.addaudithook(watch)


@pytest.mark.parametrize("behave", [behave_like_mountpoint, behave_like_gcsfuse, behave_like_sagemaker])
def test_a_job_resumes_and_exports_on_file_systems_that_stand_for_a_bucket(tmp_path, behave):
    def job():
        run_of(tmp_path / "run", 3)
        resumed = Toy()
        assert resumed.load(tmp_path / "run", missing_ok=True) == 3
        assert resumed.warnings == []
        for step in (4, 5):
            resumed.weight = float(step)
            resumed.save(tmp_path / "run", step)
            resumed.checkpoints.export(tmp_path / "out", None)

    assert not is_killed(job, lambda kill: behave(tmp_path))
    assert steps_in(tmp_path / "run") == [4, 5]
    assert (tmp_path / "out/model.safetensors").read_text() == "5.0"


@pytest.mark.parametrize("name", ["rank-0.pt.synced", "state/weight", "rank-0.pt"])
def test_an_old_save_is_gone_when_its_own_files_are(tmp_path, monkeypatch, name):
    """One file will not go away: a sync program's marker, which it puts back, or one of ours that is in use."""
    engine = run_of(tmp_path, 1, keep=1)
    (old,) = tmp_path.glob("save-1-*")
    stubborn = old / name
    is_ours = stubborn.exists()
    stubborn.touch()
    unlink = os.unlink

    def resist(path, *, dir_fd=None):
        if is_ours and Path(path).name == stubborn.name:
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(path, dir_fd=dir_fd)
        if path == stubborn:
            stubborn.touch()

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", resist)
        patch.setattr(Path, "unlink", lambda path, missing_ok=False: path.exists() and resist(path))
        engine.save(tmp_path, 2)
    assert old.exists() == is_ours
    engine.save(tmp_path, 3)
    assert steps_in(tmp_path) == [3]


def test_a_folder_that_nfs_has_cached_as_missing_is_found_by_listing_its_parent(tmp_path, monkeypatch):
    file = locate(tmp_path / "ckpt/file")
    file.mark()
    listed = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(os.path, "exists", lambda path: tmp_path in listed)
    monkeypatch.setattr(sharing, "_SECONDS_ON_ONE_NODE", 0)
    sharing.require_visible(Toy().strategy, file)
    assert tmp_path in listed


def test_an_export_has_the_usual_mode_and_leaves_the_folders_other_files(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    written = Toy().checkpoints.export(tmp_path, None)
    assert written == tmp_path / "model.safetensors"
    assert written.stat().st_mode == (tmp_path / "tokenizer.json").stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "tokenizer.json"]


def test_a_kill_at_any_write_of_an_export_leaves_the_old_weights_or_the_new(tmp_path):
    found = []
    for number in itertools.count():
        Toy(1.0).checkpoints.export(tmp_path, None)
        assert os.listdir(tmp_path) == ["model.safetensors"], "what the last kill left has been removed"
        export = lambda: Toy(2.0).checkpoints.export(tmp_path, None)  # noqa: E731
        was_killed = is_killed(export, lambda kill, number=number: kill_at_write(number, kill))
        found.append((tmp_path / "model.safetensors").read_text())
        if not was_killed:
            break
    assert found == sorted(found)
    assert set(found) == {"1.0", "2.0"}


def test_a_url_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(distcore.DistcoreError, match=r"s3://me:\*+@bucket/run is a URL.*distcore\[buckets\]"):
        Toy().save("s3://me:hunter2@bucket/run", 1)
    with pytest.raises(distcore.DistcoreError, match="pass the URL as a str"):
        Toy().save(Path("s3://bucket/run"), 1)
    assert os.listdir() == []


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_stored_code_runs_only_when_trusted_and_save_says_so(tmp_path):
    engine = Toy().save(tmp_path / "run", 1, extra=MakesAFolder(str(tmp_path / "ran")))
    assert "load() will need trusted=True" in engine.warnings[0]
    with pytest.raises(distcore.DistcoreError, match=r"posix\.mkdir.*pass trusted=True"):
        Toy().load(tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    Toy().load(tmp_path / "run", trusted=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_data_needs_no_trust(protocol):
    values = [{1, 2}, b"\xff", range(3), 1j, Path("a"), argparse.Namespace(rate=0.1), random.getstate()]
    values += [collections.defaultdict(list, a=[1]), collections.deque([1], 3), distcore.BatchConfig(global_size=4)]
    assert pickles.loads(pickle.dumps(values, protocol)) == values


@pytest.mark.parametrize(
    "name",
    ["builtins\neval", "distcore\nsubmit", "distcore.__main__\nmain", "distcore.config.job\nos.system", "this\ns"],
)
def test_no_function_is_reached_through_a_module_that_is_allowed(name):
    with pytest.raises(pickles.UntrustedValue):
        pickles.loads(f"c{name}\n.".encode())
    assert "this" not in sys.modules


def test_a_checksum_covers_every_block(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 2**20)
    content = random.Random(0).randbytes(5 * 2**20 + 3)
    expected = {"file": checksums.write(locate(tmp_path / "file"), [content[:77], content[77:]])}
    assert checksums.first_damage(locate(tmp_path), expected) is None
    for place in (0, 2**20 - 1, 4 * 2**20, len(content) - 1):
        (tmp_path / "file").write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert checksums.first_damage(locate(tmp_path), expected) == "file does not match its checksum"


def test_show_lists_each_save_and_whether_it_is_whole(tmp_path, cli):
    run_of(tmp_path, 3, keep=3)
    next(tmp_path.glob("save-2-*/state/weight")).write_text("7.0")
    saves = json.loads(cli("checkpoint", "show", "--json", tmp_path).stdout)["saves"]
    assert {save["steps"]: save["ok"] for save in saves} == {3: True, 2: False, 1: True}
    assert "DAMAGED: state/weight does not match its checksum" in cli("checkpoint", "show", tmp_path).stdout
    assert "there is no checkpoint" in cli("checkpoint", "show", tmp_path / "nothing", code=1).stderr
