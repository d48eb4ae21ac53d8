"""The parts of the Engine that need no framework: the order of the data, the folder, and the comparison."""

import collections
import math
import multiprocessing
import os
import random
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import weight_difference
from distcore.training.checkpoint import checksums, folder
from distcore.training.data.order import IndexBatches, Permutation
from distcore.training.updates import UpdateLog

SUMMARY = {"backend": "toy", "steps": 1, "world_size": 1, "parallel": {}, "layout": {}}


@given(st.integers(1, 300), st.text(max_size=3))
def test_a_shuffle_has_each_index_once(size, seed):
    order = Permutation(size, seed)
    assert sorted(order[place] for place in range(size)) == list(range(size))


def test_the_order_that_checkpoints_refer_to_never_changes():
    assert [Permutation(10**12, "0/0")[place] for place in range(2)] == [223321628717, 168807290349]
    assert [Permutation(8, "0/1")[place] for place in range(8)] == [7, 0, 3, 6, 4, 2, 1, 5]


def test_a_shuffle_is_unbiased():
    orders = [Permutation(5, str(seed)) for seed in range(3000)]
    counts = collections.Counter((order[0], order[1]) for order in orders)
    assert len(counts) == 20
    assert sum((count - 150) ** 2 / 150 for count in counts.values()) < 44  # chi-squared, 19 degrees, p = 0.001


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 3), st.integers(0, 59), st.booleans())
def test_the_ranks_shares_make_up_the_rest_of_each_epoch(size, ranks, share, offset, drop_last):
    common = {"size": size, "shuffle": True, "seed": 1, "global_size": ranks * share, "drop_last": drop_last}
    common |= {"epochs": range(2, 4), "offset": offset % size}
    whole = list(IndexBatches(**common, data_rank=0, data_ranks=1))
    shares = [IndexBatches(**common, data_rank=rank, data_ranks=ranks) for rank in range(ranks)]
    assert [{index for part in parts for index in part} for parts in zip(*shares, strict=True)] == list(map(set, whole))
    assert len(shares[-1]) == len(whole)
    if not drop_last:
        assert sum(map(len, whole)) == 2 * size - offset % size


def save(path, keep=1, pause=0.0):
    new = folder.NewSave(path, 1, damaged=())
    (new.folder / "state" / "weights").write_bytes(os.urandom(1000))
    time.sleep(pause)
    new.commit(SUMMARY, checksums.flush_and_checksum(new.folder, ["state/weights"]), keep)


def whole_saves(path):
    index = folder.read_index(path)
    finished = folder.finished_saves(path)
    saves = [folder.read_manifest(path / name) for name in folder.kept_saves(path, index) if name in finished]
    return [each for each in saves if checksums.first_damage(each.folder, each.manifest["files"]) is None]


def save_repeatedly(path, seed, has_locks):
    if not has_locks:
        folder.fcntl.flock = lambda *_: None
    pauses = random.Random(seed)
    for _ in range(15):
        try:
            save(path, pause=pauses.random() / 200)
        except (distcore.DistcoreError, FileNotFoundError):
            assert not has_locks


@pytest.mark.parametrize("has_locks", [True, False])
def test_jobs_that_save_in_one_folder_leave_a_whole_save(tmp_path, has_locks):
    save(tmp_path)
    for attempt in range(4):
        fork = multiprocessing.get_context("fork")
        jobs = [fork.Process(target=save_repeatedly, args=(tmp_path, 3 * attempt + n, has_locks)) for n in range(3)]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join(120)
        assert [job.exitcode for job in jobs] == [0] * 3
        assert whole_saves(tmp_path)
    save(tmp_path)
    assert len(list(tmp_path.glob("*/save.json"))) == 1


def test_a_live_jobs_save_is_left_alone_and_a_dead_ones_is_removed(tmp_path):
    other = folder.NewSave(tmp_path, 7, damaged=())
    save(tmp_path)
    assert other.folder.exists()
    other._marker.close()  # as the kernel does when the job dies
    save(tmp_path)
    assert not other.folder.exists()


def test_a_checksum_covers_every_block(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 2**20)
    file = tmp_path / "file"
    content = bytearray(random.Random(0).randbytes(5 * 2**20 + 3))
    file.write_bytes(content)
    expected = {"file": checksums.checksum(file)}
    assert checksums.first_damage(tmp_path, expected) is None
    for place in (0, 2**20 - 1, 4 * 2**20, len(content) - 1):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert checksums.first_damage(tmp_path, expected) == "file does not match its checksum"


@pytest.mark.filterwarnings("ignore:step .* was skipped")
@pytest.mark.parametrize(("every", "last_step"), [(1, 10), (5, 50), (20, None)])
def test_skipped_updates_are_an_error_once_they_keep_happening(every, last_step):
    log = UpdateLog(SimpleNamespace(is_main=True, plan=SimpleNamespace(precision="fp32")))
    for step in range(1, last_step or 400):
        assert log.add(step, 1.0 if step % every else math.nan) == bool(step % every)
    if last_step:
        with pytest.raises(distcore.DistcoreError, match="NaN or infinite in 10 of the last"):
            log.add(last_step, math.inf)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ({"a": [1.0, 2.0], "b": [math.nan]}, {"a": [1.0, 2.0], "b": [1.0]}, "b holds nan"),
        ({}, {"a": [1.0, 2.0], "b": [1.0]}, "lacks"),
        ({}, {}, "no weights"),
        ({"a": [1.0], "b": [1.0]}, {"a": [1.0, 2.0], "b": [1.0]}, "another shape"),
        ({"a": [0.0, 0.0], "b": [0.0]}, {"a": [0.0, 0.0], "b": [0.0]}, "did not move"),
        ({"a": [1.0, 2.0], "b": [0.0]}, {"a": [1.0, 2.0], "b": [0.001]}, "did not move"),
    ],
)
def test_the_comparison_cannot_pass_by_accident(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        weight_difference(actual, expected, initial={"a": [0.0, 0.0], "b": [0.0]})


def test_the_comparison_gives_the_largest_difference():
    assert weight_difference({"a": [[1.0, 2.5]], "b": 3}, {"a": [[1.25, 2.0]], "b": 3}) == 0.5
