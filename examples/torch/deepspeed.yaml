backend: deepspeed
strategy: deepspeed_stage_3
batch:
  global_size: 64
  accumulation: 2
gradient_clipping: 1.0
