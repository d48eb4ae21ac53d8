backend: paddle
strategy: collective
batch: {global_size: 64}
gradient_clipping: 1.0
