"""Configs for the DeepSpeed plugin's tests."""


def layout(stage, offload="none", pipeline=1, config=(), **zero):
    # Matrices are then sharded at stage 3, as in a real model, and biases are kept whole.
    zero = {"stage3_param_persistence_threshold": 10, **zero}
    return {
        "parallel": {"zero_stage": stage, "offload": offload, "pipeline_stage": pipeline},
        "deepspeed": {"config": {"zero_optimization": zero, **dict(config)}},
    }
