backend: deepspeed
parallel: {zero_stage: 3}
batch: {global_size: 8, micro_size: 2}
gradient_clipping: 1.0
