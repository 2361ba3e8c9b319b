site_name: gpuloader
site_description: Parquet with scalar and list columns to PyTorch, TensorFlow and JAX batches.
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # so that the pages ask no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/many-gpus.md
      - guides/checkpoints.md
      - guides/training-by-steps.md
      - guides/daily-retraining.md
      - guides/sequence-models.md
      - guides/torchrec.md
      - guides/hugging-face.md
      - guides/serving.md
      - guides/slow-loader.md
      - guides/containers.md
      - guides/merlin.md
  - Concepts:
      - concepts/batches.md
      - concepts/shuffle.md
      - concepts/ranks-and-resume.md
      - concepts/memory.md
      - concepts/glossary.md
      - concepts/architecture.md
  - Reference:
      - reference/sources.md
      - reference/files.md
      - reference/tables.md
      - reference/remote.md
      - reference/text-files.md
      - reference/types.md
      - reference/filters.md
      - reference/subsets.md
      - reference/transforms.md
      - reference/cache.md
      - reference/frameworks.md
      - reference/gpu.md
      - reference/api.md
      - reference/command-line.md
      - reference/formats.md
      - reference/performance.md
