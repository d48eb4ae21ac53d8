"""The Engine's check of its own results, after the first steps and at each save."""
