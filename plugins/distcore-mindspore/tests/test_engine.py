"""The Engine in this process. test_training.py has it on two ranks."""

import contextlib
import math
import warnings

import bounded_export
import pytest

import distcore
from distcore.testing import weight_difference

pytestmark = pytest.mark.framework


@pytest.fixture
def ms():
    import mindspore

    return mindspore


@pytest.fixture
def make_engine(ms):
    def sgd(model):
        return ms.nn.SGD(model.trainable_params(), 0.1)

    def mean_loss(model, inputs, targets):
        return ms.ops.mse_loss(model(inputs), targets)

    def make(model=None, make_optimizer=sgd, loss_fn=mean_loss, **config):
        strategy = stack.enter_context(distcore.get_strategy("mindspore", {"batch.global_size": 4, **config}))
        model = ms.nn.Dense(2, 1, "ones", "zeros") if model is None else model
        return strategy.engine(model, make_optimizer, loss_fn)

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def samples():
    import numpy as np

    return [(np.full(2, number / 8, np.float32), np.ones(1, np.float32)) for number in range(10)]


def train(engine, dataset, **options):
    """The samples of each batch, by their numbers."""
    seen = []
    for inputs, targets in engine.batches(dataset, **options):
        engine.step(inputs, targets)
        seen.append([round(row[0] * 8) for row in inputs.tolist()])
    return seen


@pytest.mark.parametrize(("mode", "expected"), [("graph", 1), ("pynative", 0)])
def test_graph_mode_compiles_the_model_and_sees_a_change_of_mode(ms, make_engine, mode, expected):
    class Reporter(ms.nn.Dense):
        def construct(self, inputs):
            is_compiled = 0 if ms.ops.isconstant(inputs) else 1
            return self.matmul(inputs, self.weight) * 0 + is_compiled + self.training * 10

    engine = make_engine(Reporter(2, 1), loss_fn=lambda model, inputs: model(inputs).mean(), **{"mindspore.mode": mode})
    inputs = ms.ops.ones((4, 2))
    mode_before = ms.get_context("mode")
    losses = [engine.step(inputs), engine.evaluate([inputs]), engine.step(inputs)]
    assert losses == [10 + expected, expected, 10 + expected]
    assert ms.get_context("mode") == mode_before
    assert "construct" not in vars(engine.model)


def test_evaluating_restores_each_cells_mode(ms, make_engine, samples):
    model = ms.nn.SequentialCell(ms.nn.Dense(2, 1), ms.nn.Dropout(p=0.5), ms.nn.Dropout(p=0.5)).set_train()
    model[2].set_train(False)
    engine = make_engine(model)
    assert engine.evaluate(engine.batches(samples)) == engine.evaluate(engine.batches(samples))
    assert [cell.training for cell in model] == [True, True, False]


def test_training_in_eval_mode_is_warned_of_once(make_engine, samples):
    engine = make_engine()
    assert engine.model.training
    engine.model.set_train(False)
    with pytest.warns(distcore.DistcoreWarning, match="set_train") as caught:
        train(engine, samples)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["folder", "weights.ckpt", "weights.safetensors"])
def test_an_export_loads_in_plain_mindspore(ms, make_engine, samples, tmp_path, name):
    engine = make_engine()
    engine.export(tmp_path / name)
    before = engine.full_state()
    train(engine, samples)
    file = engine.export(tmp_path / name)
    plain = ms.nn.Dense(2, 1)
    ms.load_checkpoint(str(file), plain, format=file.suffix[1:])
    assert weight_difference(plain.state_dict(), engine.full_state(), before) == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]
    (tmp_path / "other").touch()
    assert file.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_an_engine_for_inference_loads_a_training_checkpoint(ms, make_engine, samples, tmp_path):
    engine = make_engine()
    served = make_engine(make_optimizer=None, loss_fn=None)
    train(engine, samples)
    engine.save(tmp_path)
    served.load(tmp_path)
    inputs = ms.ops.ones((3, 2))
    untrained_outputs = [[2.0]] * 3
    trained_outputs = engine.model(inputs).tolist()
    assert trained_outputs != untrained_outputs
    assert served.predict([inputs])[0].tolist() == trained_outputs
    with pytest.raises(distcore.DistcoreError, match="needs an optimizer"):
        served.step(inputs)


def test_a_save_holds_buffers_random_state_and_parameters_outside_the_model(ms, make_engine, samples, tmp_path):
    def build():
        model = ms.nn.Dense(2, 1, "ones", "zeros")
        factor = ms.Parameter(ms.Tensor(1.0), "factor")
        model.register_buffer("count", ms.Tensor([0]))
        engine = make_engine(
            model,
            lambda model: ms.nn.SGD([*model.trainable_params(), factor], 0.1),
            lambda model, inputs, targets: ms.ops.mse_loss(model(inputs) * factor, targets),
        )
        return engine, factor

    (first, trained) = build()
    (second, fresh) = build()
    train(first, samples)
    first.model.count.assign_value(ms.Tensor([7]))
    ms.manual_seed(3)
    first.save(tmp_path, extra={"best": ms.Tensor([0.5])})
    random_state = ms.get_rng_state().tolist()
    ms.manual_seed(4)
    assert second.load(tmp_path)["best"].tolist() == [0.5]
    assert float(fresh) == float(trained) != 1
    assert (second.model.count.tolist(), ms.get_rng_state().tolist()) == ([7], random_state)


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_training_goes_on_after_a_load_into_a_running_engine(make_engine, samples, tmp_path, mode):
    engine = make_engine(**{"mindspore.mode": mode})
    train(engine, samples[:8])
    engine.save(tmp_path)
    saved = engine.full_state()
    train(engine, samples[:8])
    expected = engine.full_state()
    engine.load(tmp_path)
    train(engine, samples[:8], epochs=2)
    assert weight_difference(engine.full_state(), expected, saved) == 0


def test_a_learning_rate_that_the_script_sets_takes_effect(ms, make_engine, samples):
    engine = make_engine()
    train(engine, samples)
    before = engine.full_state()
    engine.optimizer.learning_rate.set_data(ms.Tensor(0.0))
    train(engine, samples)
    assert weight_difference(engine.full_state(), before) == 0


def test_a_save_of_another_model_is_refused_before_any_change(ms, make_engine, samples, tmp_path):
    engine = make_engine()
    train(engine, samples)
    engine.save(tmp_path)
    wider = make_engine(ms.nn.Dense(3, 1, "ones", "zeros"))
    with pytest.raises(distcore.DistcoreError, match=r"weight has the shape \(1, 2\) in the save and \(1, 3\) here"):
        wider.load(tmp_path)
    assert wider.model.bias.tolist() == [0]
    with pytest.raises(distcore.DistcoreError, match="only the save has the model's bias"):
        make_engine(ms.nn.Dense(2, 1, has_bias=False)).load(tmp_path)


def test_loader_options_pass_through(make_engine, samples):
    from mindspore.dataset.dataloader import default_collate

    options = {"num_workers": 2, "collate_fn": lambda rows: default_collate(rows[::-1]), "shuffle": False}
    assert train(make_engine(), samples, **options) == [[3, 2, 1, 0], [7, 6, 5, 4], [9, 8]]


def test_a_dataset_pipeline_is_a_stream(ms, make_engine, samples):
    def pipeline():
        return ms.dataset.GeneratorDataset(samples, ["inputs", "targets"], shuffle=False)

    one_epoch = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert train(make_engine(), pipeline(), epochs=2) == one_epoch + one_epoch
    assert train(make_engine(), pipeline().batch(3), batch_size=None) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    with pytest.raises(distcore.DistcoreError, match="pass batch_size=None"):
        train(make_engine(), pipeline().batch(3))


def test_a_stream_resumes_through_its_own_state(make_engine, samples, tmp_path):
    class Stream:
        position = 0

        def __iter__(self):
            while self.position < len(samples):
                self.position += 1
                yield samples[self.position - 1]

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    first = make_engine()
    second = make_engine()
    for batch in first.batches(Stream()):
        first.step(*batch)
        first.save(tmp_path)
        break
    second.load(tmp_path)
    assert train(second, Stream()) == [[4, 5, 6, 7], [8, 9]]


def test_backward_is_refused_and_leaves_nothing_behind(ms, make_engine, samples):
    engine = make_engine()
    plain = make_engine()
    with pytest.raises(distcore.DistcoreError, match=r"use step\(\)"):
        engine.backward(ms.Tensor(5.0))
    train(engine, samples), train(plain, samples)
    assert weight_difference(engine.full_state(), plain.full_state()) == 0


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_fp16_scales_the_loss_and_skips_an_overflow(ms, make_engine, monkeypatch, tmp_path, mode):
    """setup() refuses fp16 on a CPU, which lacks most of its kernels. This network needs none of those."""
    monkeypatch.setattr("distcore_mindspore.runtime.device.limits", lambda plan: [])

    def loss_fn(model, inputs):
        return model(inputs).float().mean()

    def build():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distcore.DistcoreWarning)
            model = ms.nn.Dense(2, 1, "ones", has_bias=False)
            return make_engine(model, loss_fn=loss_fn, precision="fp16", **{"mindspore.mode": mode})

    engine = build()
    inputs = ms.ops.ones((4, 2))
    norms = []
    for _ in range(2):
        engine.step(inputs)
        norms.append(engine.grad_norm)
    assert not math.isfinite(norms[0]), "65536 is too large for fp16"
    assert norms[1] == pytest.approx(math.sqrt(2))
    assert engine.model.weight.tolist() == [pytest.approx([0.9, 0.9])]
    engine.save(tmp_path)
    resumed = build()
    resumed.load(tmp_path)
    resumed.step(inputs)
    assert resumed.grad_norm == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize("suffix", [".ckpt", ".safetensors"])
def test_a_save_is_exported_in_bounded_memory_as_the_script_would(ms, make_engine, tmp_path, suffix):
    layers = [ms.nn.Dense(1024, 1024, "normal") for _ in range(20)]
    model = ms.nn.WithLossCell(ms.nn.SequentialCell(layers), ms.nn.MSELoss())  # whose names are not its paths
    engine = make_engine(model, make_optimizer=None)
    engine.save(tmp_path / "run")
    file = bounded_export.export(tmp_path / "run", tmp_path / f"by-command{suffix}", most_bytes=40 * 2**20)
    assert file.read_bytes() == engine.export(tmp_path / f"by-script{suffix}").read_bytes()
    loaded = ms.load_checkpoint(str(file), format=suffix[1:])
    assert all((loaded[weight.name].asnumpy() == weight.asnumpy()).all() for weight in model.get_parameters())
