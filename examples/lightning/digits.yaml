backend: lightning
batch: {global_size: 64}
resources: {procs_per_node: 2, accelerator: cpu}
