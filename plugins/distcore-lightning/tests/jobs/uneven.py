"""Four ranks, whose nodes the test lays out."""

from functools import partial

import toy
from cases import SPLIT, fit

toy.run_cases(
    {
        "ddp": fit,
        "deepspeed": partial(fit, "deepspeed_stage_2"),
        "fsdp2 and tensor parallel": partial(fit, "fsdp2", **SPLIT, gradient_clipping=0.5),
    }
)
