backend: torch
batch:
  global_size: 64
  accumulation: 2
gradient_clipping: 1.0
