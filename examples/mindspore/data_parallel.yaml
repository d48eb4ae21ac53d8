backend: mindspore
batch:
  global_size: 64
env:
  GLOG_v: 3  # MindSpore logs each step of joining a cluster as a warning
