backend: torch
batch: {global_size: 24}
resources: {nodes: 2, procs_per_node: 2, accelerator: cpu}
sagemaker:
  image: example.com/team/trainer:1.0  # holds ../ddp/train.py, torch, distcore, distcore-torch and distcore-sagemaker
  role: arn:aws:iam::123456789012:role/Training
  instance_type: ml.c5.xlarge
  output_path: s3://example-bucket/models
  region: us-east-1
