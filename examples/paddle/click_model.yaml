backend: paddle
strategy: async  # or sync, heter, or geo with paddle.geo_step
batch: {micro_size: 64}
paddle:
  table_parameters:
    embedding: {shard_num: 4}
