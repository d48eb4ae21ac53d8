"""What holds for an optimizer in every backend on PyTorch, and trials that show whether it suits a layout."""
