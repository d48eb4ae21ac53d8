from pathlib import Path

import bounded_export
import checkpoint_promises
import pytest

import distcore


@pytest.mark.framework
def test_checkpoints_keep_their_promises(cli, tmp_path):
    adapter = Path(__file__).parent / "scripts" / "suite_adapter.py"
    checkpoint_promises.check(cli, "paddle", adapter, tmp_path)


@pytest.mark.framework
@pytest.mark.parametrize("suffix", [".pdparams", ".safetensors"])
def test_a_save_is_exported_in_bounded_memory_as_the_script_would(tmp_path, suffix):
    import paddle

    model = paddle.nn.Sequential(*(paddle.nn.Linear(1024, 1024) for _ in range(20)))
    with distcore.get_strategy("paddle", {}) as strategy:
        engine = strategy.engine(model)
        engine.save(tmp_path / "run")
        by_script = engine.export(tmp_path / f"by-script{suffix}")
        halved = paddle.load(str(engine.export(tmp_path / "half.pdparams", "bfloat16")))
    file = bounded_export.export(tmp_path / "run", tmp_path / f"by-command{suffix}", most_bytes=40 * 2**20)
    assert file.read_bytes() == by_script.read_bytes()
    loaded = paddle.load(str(file), safetensors=suffix == ".safetensors")
    for name, weight in model.state_dict().items():
        assert loaded[name].equal_all(weight)
        assert halved[name].astype("float32").equal_all(weight.astype("bfloat16").astype("float32"))
