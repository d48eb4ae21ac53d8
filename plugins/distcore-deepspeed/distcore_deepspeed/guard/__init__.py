"""Make a DeepSpeed engine update its weights as plain PyTorch would, whatever ordinary thing the script does."""
