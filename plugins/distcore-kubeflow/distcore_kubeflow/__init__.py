"""Kubeflow detection and PyTorchJob, PaddleJob and TrainJob submission, for distcore."""
