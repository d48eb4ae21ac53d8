"""DeepSpeed's config: reading, building and checking it. Nothing here imports the framework."""
