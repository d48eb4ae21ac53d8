"""What keeps the ranks in agreement, for the Engine, Lightning and DeepSpeed alike."""
