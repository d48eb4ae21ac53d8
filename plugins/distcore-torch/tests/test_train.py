"""engine.train: the same micro-batches and random numbers on any world, batches of any shape, saving and logging."""

import pytest

from distcore.testing import weight_difference

pytestmark = pytest.mark.framework

EXACT = 1e-6
SHAPES = ["patches", "lists", "samples", "graphs", "time first", "packed", "padding-free"]
LAYOUTS = ["ddp", "fsdp", "pipeline", "tensor"]


@pytest.fixture(scope="module")
def worlds(launch, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    phases = {2: "first", 1: "later", 4: "later"}
    return {ranks: launch("train_loop.py", ranks, root, phase) for ranks, phase in phases.items()}


@pytest.fixture(scope="module")
def two(worlds):
    return worlds[2]


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", ["replicated", "sharded", "resumed", "by hand"])
def test_random_habits_give_the_same_weights_on_any_number_of_ranks(worlds, name, ranks):
    assert weight_difference(worlds[ranks][name][0], worlds[1]["replicated"][0]) < EXACT


@pytest.mark.parametrize("name", ["workers", "recomputed"])
def test_loader_workers_and_recomputation_draw_the_same_numbers(worlds, two, name):
    assert weight_difference(two[name][0], worlds[1]["replicated"][0]) < EXACT


def test_a_pipelines_first_stage_draws_what_one_process_does(worlds, two):
    assert weight_difference(two["first stage"][0], worlds[1]["no later dropout"][0]) < EXACT
    assert weight_difference(two["first stage"][0], worlds[1]["replicated"][0]) > 0.01


def test_each_micro_batch_has_numbers_of_its_own_and_the_script_keeps_its_generators(two):
    numbers = [number for rank in two["draws"] for draws in rank["draws"] for number in draws]
    assert len(set(numbers)) == len(numbers) > 90
    for rank in two["draws"]:
        assert rank["keeps_generators"]
        first, second = rank["samples"]
        assert first != second


def test_without_reseeding_ranks_that_were_seeded_alike_draw_alike(two):
    first, second = two["draws without reseeding"]
    assert first["draws"][:4] == second["draws"][:4]


@pytest.mark.parametrize("how", [*LAYOUTS, "unsplit"])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_batch_trains_and_evaluates_like_one_process(two, shape, how):
    for rank in two[f"{shape} {how}"]:
        assert "refusal" not in rank
        assert rank["difference"] < EXACT
        assert rank["evaluation_error"] < EXACT


@pytest.mark.parametrize("shape", SHAPES)
def test_step_splits_lists_and_refuses_what_it_cannot_split(two, shape):
    for rank in two[f"{shape} split"]:
        if shape in ("lists", "samples"):
            assert rank["difference"] < EXACT
        else:
            assert "engine.train()" in rank["refusal"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gathered_predictions_are_in_the_datasets_order_on_every_rank(two, layout):
    for numbers in two[f"gathered {layout}"]:
        assert numbers == list(range(11))


def test_it_yields_each_step_and_knows_how_many_remain(two):
    result = two["logging"][0]
    assert result["length"] == 5
    assert [step["number"] for step in result["steps"]] == [1, 2, 3, 4, 5]
    assert [step["epoch"] for step in result["steps"]] == [0, 0, 0, 1, 1]
    assert result["later_lengths"] == [3 * 3 - 5, 40 - 5]


def test_the_main_rank_logs_each_step_with_what_the_script_added(two):
    main, other = two["logging"]
    assert other["logged"] == {}
    for step in main["steps"]:
        values = main["logged"][str(step["number"])]
        assert values["loss"] == step["loss"]
        assert values["grad_norm"] == step["grad_norm"]
        assert values["learning_rate"] == pytest.approx(0.1 / 2 ** step["number"])
        assert values["samples_per_second"] > 0
        assert values["size"] == 2
        assert values.get("validation") == (1.5 if step["number"] == 2 else None)


def test_a_signal_saves_and_ends_the_script_and_the_next_run_goes_on(worlds, two):
    for runs in two["saving"]:
        assert runs["stopped"] == {"steps": [1, 2, 3], "exit": 0}
        assert runs["resumed"]["steps"] == [4, 5, 6]
        assert runs["finished"]["steps"] == []
        assert runs["saves"] == [2, 3, 4, 6]
        assert weight_difference(runs["finished"]["weights"], worlds[1]["replicated"][0]) < EXACT


def test_the_main_ranks_clock_decides_when_all_save(two):
    assert two["saving_by_the_clock"][0] == [3, 6]


def test_a_metric_counts_each_sample_once_though_a_rank_has_none(two):
    assert two["metric_counts"][0] == {"total": 2 * 17, "values": 2 * 17}


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_loss_that_gathers_from_all_ranks_is_refused_where_one_has_no_samples(cli, scripts, tmp_path, layout):
    flags = ["-n", 2, "--preload", "torch._dynamo,torch.distributed.fsdp,torchmetrics"]
    done = cli("run", *flags, scripts / "train_loop.py", tmp_path, tmp_path, layout, code=1)
    assert "2 whole batches" in done.stdout
    assert "pass drop_last=True" in done.stderr
