"""Every use of DeepSpeed's private API while training. Each module says why nothing public will do."""
