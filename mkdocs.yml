site_name: distcore
theme: {name: readthedocs, highlightjs: false}
exclude_docs: |
  generate.py
  __pycache__/
markdown_extensions: [tables, fenced_code]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - concepts.md
  - choosing.md
  - config.md
  - command-line.md
  - launcher.md
  - jobs.md
  - rehearsal.md
  - verify.md
  - training-loop.md
  - checkpoints.md
  - huggingface.md
  - migrating.md
  - upgrading.md
  - support.md
  - Backends:
      - backends/lightning.md
      - backends/torch.md
      - backends/deepspeed.md
      - backends/paddle.md
      - backends/mindspore.md
  - Clusters:
      - clusters/slurm.md
      - clusters/kubeflow.md
      - clusters/sagemaker.md
      - clusters/mpi.md
  - findings.md
  - api.md
  - plugins.md
  - tutorial.md
  - benchmarks.md
  - contributing.md
