"""Models that recompute re-entrantly, do things to their own weights, or have a ``to`` of their own."""

from functools import partial

import torch
import toy
from torch import nn
from torch.utils.checkpoint import checkpoint

import distcore

LAYOUTS = {"ddp": {}, "fsdp": {"zero_stage": 3}, "tensor": {"model_parallel": 2}, "pipeline": {"pipeline_stage": 2}}
PLAN = {"0": "colwise", "1": "rowwise"}


class Recomputed(nn.Linear):
    def forward(self, x):
        return x + checkpoint(lambda x: nn.Linear.forward(self, x).tanh(), x, use_reentrant=True)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None])[0][0]


class Clamped(nn.Linear):
    limit = 0.1

    def forward(self, x):
        self.weight.data.clamp_(-self.limit, self.limit)
        return super().forward(x)


class NeverClamped(Clamped):
    limit = 100


class Reassigned(nn.Linear):
    """The values stay as they are."""

    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 100)
        return super().forward(x)


class Masked(nn.Linear):
    """Trains half of its rows."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.register_hook(lambda gradient: gradient * torch.tensor([[0.0], [1.0], [0.0], [1.0]]))
        self.bias.register_post_accumulate_grad_hook(self.drop_gradient)

    @staticmethod
    def drop_gradient(parameter):
        parameter.grad.zero_()


class Marked(nn.Linear):
    """Its weight has an attribute for the optimizer, and one for the forward pass."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.rate = 0.5
        self.weight.gain = 2

    def forward(self, x):
        return super().forward(x) * getattr(self.weight, "gain", 1)


class RandomFeatures(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.features = torch.randn(4, 4)

    def forward(self, x):
        return super().forward((x @ self.features.to(x.device)).sin())


class RandomClosure(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        features = {"matrix": torch.randn(4, 4)}
        self.register_forward_pre_hook(lambda _, inputs: inputs[0] @ features["matrix"].to(inputs[0].device))


class RandomOrder(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.order = torch.randperm(4).tolist()

    def forward(self, x):
        return super().forward(x[:, self.order])


WITH_RANDOM_CONSTANTS = (RandomFeatures, RandomClosure, RandomOrder)


class Listed(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weights = [self.weight]

    def forward(self, x):
        return x @ self.weights[0]


class Mirrored(nn.Linear):
    """Two parameters in one piece of memory, as some autoencoders have."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.back = nn.Parameter(self.weight.T)

    def forward(self, x):
        return nn.functional.linear(super().forward(x).tanh(), self.back)


class Halves(nn.Linear):
    """Two parameters that interleave in one piece of memory, and share no element."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight, self.back = map(nn.Parameter, torch.randn(4, 8).chunk(2, dim=1))

    def forward(self, x):
        return nn.functional.linear(super().forward(x).tanh(), self.back)


class Windows(Halves):
    """The same, but they share a column."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        whole = torch.randn(4, 7)
        self.weight, self.back = nn.Parameter(whole[:, :4]), nn.Parameter(whole[:, 3:])


class Moved(nn.Sequential):
    """Notes where it is sent, as a model does that holds tensors of its own."""

    device = None

    def to(self, device):
        self.device = device
        return super().to(device)


def make_model(middle):
    torch.manual_seed(0)
    return Moved(nn.Linear(4, 4), nn.Linear(4, 4), middle(4, 4), nn.Linear(4, 4), middle(4, 4))


def sgd(model):
    return torch.optim.SGD([{"params": [weight], "lr": getattr(weight, "rate", 0.1)} for weight in model.parameters()])


def classes_under_fsdp():
    with toy.strategy_for(LAYOUTS["fsdp"]) as strategy:
        engine = strategy.engine(partial(make_model, Marked), sgd, one_call, units=[Marked])
        return [type(module).__name__ for module in engine.model.modules()]


def one_call(model, x):
    return model(x).square().mean()


def two_calls(model, x):
    return (model(x) - model(-x)).sigmoid().mean()


def trained(layout, middle, loss_fn=one_call, is_made=False):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    plain = make_model(middle)
    with toy.strategy_for(LAYOUTS[layout], gradient_clipping=None) as strategy:
        source = make_model(middle) if is_made else partial(make_model, middle)
        try:
            engine = strategy.engine(source, sgd, loss_fn, tensor_plan=PLAN)
        except distcore.ConfigError as error:
            return {"refusal": str(error)}
        for _ in range(2):
            share = x[strategy.data_rank :: strategy.plan.parallel.data_parallel]
            refusal = toy.refusal(partial(engine.step, share))
            if refusal:
                return {"refusal": refusal}
            plain.zero_grad()
            loss_fn(plain, x).backward()
            sgd(plain).step()
        state = engine.full_state()
        return {
            "distance": toy.distance(state, plain) if state else 0.0,
            "was_moved": engine.model.device == strategy.device,
        }


toy.report(
    {
        **{f"recurrent, {layout}": partial(trained, layout, Recurrent) for layout in LAYOUTS},
        **{f"one call, {layout}": partial(trained, layout, Recomputed) for layout in LAYOUTS},
        **{f"two calls, {name}": partial(trained, name, Recomputed, two_calls) for name in ("fsdp", "tensor", "ddp")},
        **{
            f"{middle.__name__}, {layout}": partial(trained, layout, middle)
            for middle in (Clamped, NeverClamped, Reassigned, Masked, Marked, *WITH_RANDOM_CONSTANTS)
            for layout in ("ddp", "fsdp", "pipeline")
        },
        **{f"Mirrored, {layout}": partial(trained, layout, Mirrored) for layout in LAYOUTS},
        "Mirrored and made, fsdp": partial(trained, "fsdp", Mirrored, is_made=True),
        "Windows, fsdp": partial(trained, "fsdp", Windows),
        "Halves, fsdp": partial(trained, "fsdp", Halves),
        "classes": classes_under_fsdp,
        "Listed, fsdp": partial(trained, "fsdp", Listed, is_made=True),
    }
)
