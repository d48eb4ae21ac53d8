"""The contract of an Engine."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pytest

from distcore.config.mappings import merge, nest
from distcore.testing import engine_job as job
from distcore.testing.support import python
from distcore.testing.weights import weight_difference

_EXACT = 1e-6
#: For each of ``layouts``, a run's result on each rank.
Results = list[list[dict[str, Any]]]


@pytest.mark.framework
class EngineSuite:
    """Trains a small network in each layout, and compares it with the same arithmetic in plain Python.

    ``adapter`` is a Python file that is imported in each rank, and builds these from the framework:

    - ``make_model(weights)``: ``w2 @ tanh(w1 @ x + b1) + b2``, from a dict of nested lists with those four names.
    - ``make_optimizer(model, learning_rate, momentum)``: SGD, whose velocity is ``momentum * velocity + gradient``.
    - ``loss_fn(model, inputs, targets)``: the mean squared error.
    - ``make_dataset(inputs, targets)``: a dataset of such pairs that can be indexed, from nested lists.
    - ``read_weights(state)``: the four weights in ``engine.full_state()``, under the names and shapes above.
    - ``check_layout(engine)``, where a layout shards or splits the model: asserts that this rank holds only its part.
    - Optionally ``dropout(inputs)``: a dropout that draws from the framework's own generator.
    - Optionally ``KEYWORDS`` for ``strategy.engine``.
    """

    #: The backend to test.
    name: ClassVar[str]
    #: The path of the adapter.
    adapter: ClassVar[str | os.PathLike[str]]
    #: Keys that every job of this backend needs, to run on a CPU.
    config: ClassVar[Mapping[str, Any]] = {}
    #: The keys of each layout to train on two ranks. Each one's checkpoint is also resumed in one process, without
    #: the keys that need several. Layouts share a launch unless ``launches_each_layout`` is set.
    layouts: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    #: For a framework that can be set up in only one layout in a process's life.
    launches_each_layout: ClassVar[bool] = False
    #: False where the backend accepts ``precision: bf16``, but its framework cannot run that on a CPU.
    runs_bf16: ClassVar[bool] = True
    #: Further flags for ``distcore run``, such as ``--preload``.
    flags: ClassVar[Sequence[str]] = ()

    @pytest.fixture(scope="class")
    @classmethod
    def results(cls, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Results]:
        return cls.run_jobs(tmp_path_factory.mktemp("engine"))

    @classmethod
    def run_jobs(cls, folder: Path) -> dict[str, Results]:
        """Launch the jobs whose results the tests look at."""
        configs = [merge(nest({"backend": cls.name, **cls.config}), nest(layout)) for layout in cls.layouts]
        numbered = list(enumerate(configs))
        shares = [[layout] for layout in numbered] if cls.launches_each_layout else [numbered]
        for share in shares:
            cls._launch(folder, 2, share)
        cls._launch(folder, 1, [(number, _for_one_process(config)) for number, config in numbered])

        def read(ranks: int) -> Results:
            return [
                [json.loads((folder / f"{number}-{rank}-of-{ranks}.json").read_text()) for rank in range(ranks)]
                for number, _ in numbered
            ]

        return {"two": read(2), "one": read(1)}

    @classmethod
    def _launch(cls, folder: Path, ranks: int, configs: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        launch = ("-m", "distcore", "run", "-n", str(ranks), *cls.flags, job.__file__)
        arguments = (os.fspath(cls.adapter), str(folder), json.dumps(configs), json.dumps(cls.runs_bf16))
        python(*launch, *arguments, env={"DISTCORE_CONFIG": json.dumps(configs[0][1])})

    def _assert_trained(self, results: Results, run: str, expected: job.Trained) -> None:
        for layout, ranks in zip(self.layouts, results, strict=True):
            difference = weight_difference(ranks[0][run]["weights"], expected.weights, job.initial_weights(0))
            assert difference < _EXACT, f"{layout}: the weights are {difference:.2g} from one plain process's"
            for rank in ranks:
                steps = len(rank[run]["losses"])
                assert rank[run]["steps"] == len(expected.losses), f"{layout}: the count of steps is wrong"
                assert rank[run]["losses"] == pytest.approx(expected.losses[-steps:], rel=1e-5), f"{layout}: losses"
                assert rank[run]["norms"] == pytest.approx(expected.norms[-steps:], rel=1e-5), f"{layout}: norms"

    def test_accumulates_and_averages_like_one_process(self, results: dict[str, Results]) -> None:
        self._assert_trained(results["two"], "plain", job.reference(clipping=None))

    def test_adds_up_a_loss_that_is_a_sum(self, results: dict[str, Results]) -> None:
        self._assert_trained(results["two"], "summed", job.reference(clipping=None, is_summed=True))

    def test_clips_like_one_process(self, results: dict[str, Results]) -> None:
        self._assert_trained(results["two"], "clipped", job.reference(job.CLIPPING))

    def test_splits_a_step_into_micro_batches(self, results: dict[str, Results]) -> None:
        for layout, ranks in zip(self.layouts, results["two"], strict=True):
            for rank in ranks:
                assert rank["plain"]["largest_micro_batch"] <= rank["micro_size"], f"{layout}: it does not accumulate"

    def test_applies_or_refuses_bf16(self, results: dict[str, Results]) -> None:
        weights = results["one"][0][0].get("bf16")
        if weights is None:
            pytest.skip("the backend does not train in bf16 here")
        difference = weight_difference(weights, job.reference(clipping=None).weights, job.initial_weights(0))
        assert difference > _EXACT, "precision is accepted, and the result is that of fp32"
        assert difference < 0.02

    def test_resumes_in_the_middle_of_an_epoch(self, results: dict[str, Results]) -> None:
        self._assert_trained(results["two"], "resumed", job.reference(job.CLIPPING))

    def test_resumes_on_another_world_size(self, results: dict[str, Results]) -> None:
        self._assert_trained(results["one"], "resumed", job.reference(job.CLIPPING))

    def test_draws_the_same_numbers_in_any_layout_and_after_a_resume(self, results: dict[str, Results]) -> None:
        noiseless = job.reference(clipping=None).weights
        micro_batches = job.EPOCHS * math.ceil(job.SAMPLES / job.MICRO_SIZE)
        for layout, ranks, (alone,) in zip(self.layouts, results["two"], results["one"], strict=True):
            expected = alone["noisy"]
            assert len(expected["draws"]) == micro_batches, f"{layout}: micro-batches share their random numbers"
            assert weight_difference(expected["weights"], noiseless) > 1e-3, f"{layout}: the noise has no effect"
            assert weight_difference(ranks[0]["noisy"]["weights"], expected["weights"]) < _EXACT, layout
            resumed = alone["noisy_resumed"]
            assert resumed["steps"] == expected["steps"][job.SAVED_AT :], f"{layout}: train() does not resume"
            assert weight_difference(resumed["weights"], expected["weights"]) < _EXACT, f"{layout}: resumed"

    def test_logs_each_step(self, results: dict[str, Results]) -> None:
        for layout, (main, other) in zip(self.layouts, results["two"], strict=True):
            assert len(main["noisy"]["logged"]) == len(main["noisy"]["steps"]), layout
            assert not other["noisy"]["logged"], f"{layout}: only the main rank logs"
            for values in main["noisy"]["logged"]:
                assert values.keys() >= {"loss", "grad_norm", "samples_per_second"}, layout
                assert values.get("learning_rate", job.LEARNING_RATE) == pytest.approx(job.LEARNING_RATE), layout

    def test_skips_a_step_whose_gradient_is_not_finite(self, results: dict[str, Results]) -> None:
        for layout, ranks in zip(self.layouts, results["two"], strict=True):
            assert weight_difference(ranks[0]["after_nan"], ranks[0]["plain"]["weights"]) == 0, layout
            assert ranks[0]["nan_warnings"], f"{layout}: nothing warned of the skipped step"

    def test_evaluates_and_predicts_each_sample_once(self, results: dict[str, Results]) -> None:
        weights = job.reference(clipping=None).weights
        inputs, targets = job.samples()
        outputs = [job.forward(weights, row)[1] for row in inputs]
        for layout, ranks in zip(self.layouts, results["two"], strict=True):
            by_data_rank = {rank["data_rank"]: rank["predictions"] for rank in ranks}
            predicted = sorted(row for rows in by_data_rank.values() for row in rows)
            assert weight_difference({"outputs": predicted}, {"outputs": sorted(outputs)}) < 1e-5, layout
            for rank in ranks:
                assert rank["predictions"] == by_data_rank[rank["data_rank"]], f"{layout}: a model's ranks disagree"
                expected = job.loss_and_gradient(weights, inputs, targets)[0]
                assert rank["evaluation"] == pytest.approx(expected, rel=1e-5), layout

    def test_refuses_a_damaged_save(self, results: dict[str, Results]) -> None:
        for layout, ranks in zip(self.layouts, results["two"], strict=True):
            assert all("checksum" in rank["damage"] for rank in ranks), layout


def _for_one_process(config: Mapping[str, Any]) -> dict[str, Any]:
    several = ("data_parallel", "model_parallel", "pipeline_stage", "micro_batch_num", "shard_size")
    return {
        **config,
        "parallel": {key: value for key, value in config.get("parallel", {}).items() if key not in several},
    }
