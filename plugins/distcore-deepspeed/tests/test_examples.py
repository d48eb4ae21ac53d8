"""The Hugging Face examples, on the real distilgpt2."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.framework
EXAMPLES = Path(__file__).parents[3] / "examples" / "huggingface"
MODEL = "distilbert/distilgpt2"
PRELOAD = ("--preload", "deepspeed,transformers.trainer,transformers.models.gpt2.modeling_gpt2")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its first layer, without dropout so that runs can be compared."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("model")
    whole = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    whole.transformer.h = whole.transformer.h[:1]
    whole.config.n_layer = 1
    whole.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def weights(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []
    assert model.lm_head.weight is model.transformer.wte.weight
    return model.state_dict()


def mean_distance(first, second):
    return sum((first[name] - second[name]).abs().sum() for name in first) / len(first)


def test_one_script_fine_tunes_alike_under_fsdp2_and_zero3(cli, model, tmp_path):
    losses = {}
    for name in ("fsdp2", "zero3"):
        arguments = ("--model", model, "--output", tmp_path / name, "--steps", 2, "--length", 16)
        flags = ("-n", 2, "-c", EXAMPLES / f"{name}.yaml", "--set", "batch.global_size=4", *PRELOAD)
        output = cli("run", *flags, EXAMPLES / "finetune.py", *arguments, timeout=900).stdout
        losses[name] = [float(number) for number in re.findall(r"(?:loss:?|before,) ([0-9.]+)", output)]
    assert len(losses["zero3"]) == 4
    assert losses["zero3"] == pytest.approx(losses["fsdp2"], abs=1e-3)
    assert losses["zero3"][-1] < losses["zero3"][-2], "the held-out loss did not fall"
    tuned = weights(tmp_path / "zero3")
    assert mean_distance(tuned, weights(tmp_path / "fsdp2")) < 0.01 * mean_distance(tuned, weights(model))


def test_an_unchanged_trainer_script_runs_with_its_own_json(cli, model, tmp_path):
    config = EXAMPLES / "ds_config.json"
    arguments = ("--deepspeed", config, "--model", model, "--output_dir", tmp_path, "--use_cpu", "--length", 8)
    arguments += ("--max_steps", 2, "--per_device_train_batch_size", 2, "--save_strategy", "no")
    done = cli("run", "-n", 2, "-c", config, *PRELOAD, EXAMPLES / "trainer.py", *arguments, timeout=900)
    assert "trained on 2 ranks with DeepSpeedEngine" in done.stdout
    assert done.stderr.count("[auto-values]") == 1
    assert mean_distance(weights(tmp_path), weights(model)) > 0
