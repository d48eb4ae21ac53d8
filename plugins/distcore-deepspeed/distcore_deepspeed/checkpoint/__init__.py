"""Save in DeepSpeed's own format, and resume from it in any layout."""
