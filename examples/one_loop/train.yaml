batch: {global_size: 16, accumulation: 2}
gradient_clipping: 1.0
