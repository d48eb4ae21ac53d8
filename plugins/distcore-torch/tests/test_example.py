"""examples/torch, as its docstring runs it."""

import re
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "torch"


@pytest.mark.framework
def test_ends_with_one_loss_whether_or_not_it_changes_layout_on_the_way(cli, tmp_path):
    def train(ranks, folder, steps, *settings):
        flags = ["-n", ranks, "-c", EXAMPLE / "train.yaml", "--preload", "torch._dynamo,torch.distributed.checkpoint"]
        flags += [f"--set=parallel.{setting}" for setting in settings]
        script = [EXAMPLE / "train.py", "--checkpoint", tmp_path / folder, "--steps", steps]
        done = cli("run", *flags, "--set=resources.accelerator=cpu", *script)
        output = done.stdout
        assert re.search(rf"step {steps}/{steps}: loss .* samples/s, 0:00:00 left", done.stderr)
        assert steps < 10 or "validation_loss" in done.stderr
        return float(re.findall(rf"test loss (\S+) after {steps} steps", output)[0])

    straight = train(1, "straight", 20)
    assert train(2, "moved", 7, "zero_stage=3") > straight
    assert train(4, "moved", 20, "model_parallel=2", "pipeline_stage=2") == pytest.approx(straight, abs=1e-4)
    assert straight < 1


@pytest.mark.framework
def test_smollm2_is_tuned_in_30_lines(cli, tmp_path):
    """A tiny model in a folder of the real one's name stands in for it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(16)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model_folder = tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct"
    LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)).save_pretrained(model_folder)
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0").save_pretrained(model_folder)
    (tmp_path / "docs").mkdir()
    paragraphs = [" ".join(map(str, range(1 + number % 5, 9 + number % 7))) for number in range(200)]
    (tmp_path / "docs" / "counting.md").write_text("\n\n".join(paragraphs))

    script = EXAMPLE.parent / "huggingface" / "smollm2.py"
    flags = ["-n", 2, "-c", script.with_name("fsdp2.yaml"), "--set=resources.accelerator=cpu"]
    flags += ["--preload", "torch._dynamo,datasets,transformers.models.llama.modeling_llama"]
    cli("run", *flags, script, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")})

    assert len(script.read_text().splitlines()) <= 30
    board = EventAccumulator(str(tmp_path / "runs")).Reload()
    rates = [event.value for event in board.Scalars("learning_rate")]
    assert len(rates) == 60
    assert rates.index(max(rates)) == 6
    validation = {event.step: event.value for event in board.Scalars("validation_loss")}
    assert validation[20] > validation[40] > validation[60]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.vocab_size == 16
