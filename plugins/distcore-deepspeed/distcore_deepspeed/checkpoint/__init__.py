"""Save and load ZeRO's partitions in the format that all backends on PyTorch share."""
