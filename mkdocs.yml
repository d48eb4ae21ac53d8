site_name: distcore
theme: {name: readthedocs, highlightjs: false}
exclude_docs: |
  generate.py
  __pycache__/
markdown_extensions: [tables, fenced_code]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - choosing.md
  - what-works.md
  - Training:
      - training-loop.md
      - checkpoints.md
      - huggingface.md
      - migrating.md
  - Running:
      - rehearsal.md
      - verify.md
      - launcher.md
      - jobs.md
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
  - Reference:
      - config.md
      - command-line.md
      - findings.md
      - api.md
      - support.md
      - benchmarks.md
  - Extending:
      - plugins.md
      - plugin-tutorial.md
      - plugin-api.md
      - contributing.md
