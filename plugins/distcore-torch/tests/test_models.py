"""Models as people load them, and the cost of a step, in one process."""

import copy
import math
import threading

import pytest

import distcore
from distcore.testing import weight_difference

pytestmark = pytest.mark.framework


def strategy_for(**config):
    return distcore.get_strategy("torch", {"resources": {"accelerator": "cpu"}, **config})


def llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))


def sgd(model):
    import torch

    return torch.optim.SGD(model.parameters())


def total_output(model, x):
    return model(x).sum()


def trained(strategy, model, rate=0.1, steps=1):
    import torch

    def adamw(model):
        return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=rate)

    engine = strategy.engine(model, adamw, lambda model, tokens: model(input_ids=tokens, labels=tokens).loss)
    for _ in range(steps):
        engine.step(torch.arange(16).view(2, 8))
    return engine


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("preset", ["ddp", "fsdp2"])
def test_a_model_stored_in_bf16_keeps_small_updates(preset, precision):
    with strategy_for(strategy=preset, precision=precision) as strategy:
        state = trained(strategy, lambda: llama().bfloat16(), rate=1e-5).full_state()
    for name, initial in llama().bfloat16().state_dict().items():
        assert (state[name] != initial).float().mean() > 0.9, name


@pytest.mark.parametrize("preset", ["ddp", "fsdp"])
def test_a_frozen_bf16_matrix_keeps_its_type_until_it_is_thawed(preset):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1)).bfloat16()
    with strategy_for(strategy=preset, precision="bf16") as strategy:
        engine = strategy.engine(model, sgd, total_output)
        engine.step(torch.ones(1, 2))
        assert model[0].weight.dtype == torch.bfloat16
        assert model[1].weight.dtype == torch.float32
        model.requires_grad_(True)
        if preset == "fsdp":
            with pytest.raises(distcore.DistcoreError, match=r"0\.weight was sharded in torch.bfloat16.*float\(\)"):
                engine.step(torch.ones(1, 2))
        else:
            engine.step(torch.ones(1, 2))
            assert model[0].weight.dtype == torch.float32


def test_a_script_may_go_on_passing_inputs_in_the_type_that_it_loaded():
    import torch

    with strategy_for() as strategy:
        engine = strategy.engine(torch.nn.Linear(2, 1).bfloat16())
        assert engine.model(torch.ones(1, 2).bfloat16()).dtype == torch.float32


def test_a_compiled_transformers_model_exports_a_folder_that_loads(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    (tmp_path / "model-00001-of-00002.safetensors").write_text("from an earlier export")
    with strategy_for(strategy="fsdp") as strategy, torch.compiler.set_stance("force_eager"):
        engine = trained(strategy, lambda: torch.compile(llama().bfloat16(), backend="eager"))
        assert engine.export(tmp_path) == tmp_path / "model.safetensors"
        state = engine.full_state()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert weight_difference(exported, state, llama().state_dict()) == 0
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["model.safetensors"]


def test_a_sharded_transformers_model_can_be_called_between_steps():
    import torch

    tokens = torch.arange(8)[None]
    with strategy_for(strategy="fsdp") as strategy:
        engine = strategy.engine(llama)
        output = engine._backend.map_tensors(engine._backend.to_host, engine.model(tokens, use_cache=False))
        assert hasattr(engine.model.lm_head.weight, "placements")
    assert torch.equal(output.logits, llama()(tokens).logits)


def test_a_peft_model_exports_an_adapter_that_loads(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    def make():
        return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

    with strategy_for(strategy="fsdp") as strategy:
        engine = trained(strategy, make, steps=2)
        engine.export(tmp_path)
        state = engine.full_state()
    assert weight_difference(PeftModel.from_pretrained(llama(), tmp_path).state_dict(), state, make().state_dict()) == 0


def test_a_compiled_model_stays_compiled_and_its_copy_has_its_own_weights():
    import torch

    graphs = []
    x = torch.ones(1, 2)

    def recording_backend(graph, inputs):
        graphs.append(graph)
        return graph

    wrapper = torch.compile(torch.nn.Linear(2, 1), backend=recording_backend)
    with strategy_for() as strategy:
        model = strategy.engine(wrapper).model
    twin = copy.deepcopy(model)
    twin.bias += 1
    assert (twin(x) - model(x)).item() == pytest.approx(1)
    assert graphs
    assert list(model.state_dict()) == ["weight", "bias"]


def test_the_thread_of_a_background_save_leaves_the_gpu_alone(tmp_path, monkeypatch):
    import torch

    def current_stream():
        raise AssertionError("this would make a context on GPU 0 in every rank")

    with strategy_for() as strategy:
        engine = regression(strategy, is_fused=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: threading.current_thread() != threading.main_thread())
        monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
        engine.save(tmp_path, "saved", wait=False)
        assert engine.load(tmp_path) == "saved"


def norm_of_step(engine, *batch):
    engine.step(*batch)
    return engine.grad_norm


def regression(strategy, is_fused):
    import torch

    def make_optimizer(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=is_fused)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    return strategy.engine(torch.nn.Linear(2, 1), make_optimizer, lambda model, x: (model(x).sum(), (x != 0).sum()))


def traffic_of_a_step(engine):
    """What an ordinary step does. The first three also check the job."""
    import torch
    from host_traffic import HostTraffic

    with HostTraffic(engine) as traffic:
        for _ in range(4):
            traffic.events.clear()
            loss = engine.step(torch.ones(4, 2))
    assert type(loss) is float
    return traffic.events


@pytest.mark.parametrize("preset", ["ddp", "fsdp"])
def test_with_a_fused_optimizer_the_host_waits_only_for_the_forward_pass(preset):
    import torch

    def fused(model):
        return torch.optim.AdamW(model.parameters(), fused=True)

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))  # a skipped step would restore buffers
    with strategy_for(strategy=preset, gradient_clipping=0.1) as strategy:
        events = traffic_of_a_step(strategy.engine(model, fused, total_output))
    # One wait is for the previous step's norm, which has long arrived.
    assert events == ["copy", "backward", "wait", "wait", "copy", "update"]


def test_another_optimizer_waits_once_more_before_its_update():
    import torch

    with strategy_for(gradient_clipping=0.1) as strategy:
        events = traffic_of_a_step(strategy.engine(torch.nn.Linear(2, 1), sgd, total_output))
    assert events == ["copy", "backward", "wait", "copy", "wait", "update"]


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_skipped_step_leaves_the_weights_the_optimizer_and_the_scheduler(is_fused):
    import torch

    with strategy_for() as strategy:
        engine = regression(strategy, is_fused)
        engine.step(torch.ones(4, 2))
        before = engine.full_state()
        with pytest.warns(distcore.DistcoreWarning, match="step 2 was skipped"):
            norm = norm_of_step(engine, torch.full((4, 2), torch.inf))
        assert not math.isfinite(norm)
        assert weight_difference(engine.full_state(), before) == 0
    assert [state["step"] for state in engine.optimizer.state.values()] == [1, 1]
    assert engine.scheduler.last_epoch == 1
    assert engine.optimizer.param_groups[0]["lr"] == 0.05
