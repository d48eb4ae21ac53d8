"""The training loop on DeepSpeed's engines."""
