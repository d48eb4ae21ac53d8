"""PaddlePaddle fleet: collective and parameter-server training, for distcore."""
