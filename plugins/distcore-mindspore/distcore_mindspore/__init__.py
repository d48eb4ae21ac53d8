"""MindSpore data-parallel and auto-parallel training, for distcore."""
