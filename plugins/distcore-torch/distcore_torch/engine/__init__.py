"""The training loop, in every layout."""
