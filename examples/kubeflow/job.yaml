backend: torch
batch: {global_size: 24}
resources: {nodes: 2, procs_per_node: 2, accelerator: cpu}
kubeflow:
  kind: PyTorchJob
  image: example.com/team/trainer:1.0  # holds ../ddp/train.py, torch, distcore, distcore-torch and distcore-kubeflow
  pod_template:
    spec:
      containers:
        - resources:
            requests: {cpu: 2, memory: 2Gi}
