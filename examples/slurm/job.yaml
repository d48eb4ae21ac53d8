backend: torch
batch: {global_size: 64}
resources: {nodes: 2, procs_per_node: 1}
slurm:
  time: 00:30:00
  requeue: true
