"""SageMaker detection, distribution settings and training-job submission, for distcore."""
