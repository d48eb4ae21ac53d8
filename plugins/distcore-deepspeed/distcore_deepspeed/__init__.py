"""DeepSpeed ZeRO, offload and pipelines, for distcore."""
