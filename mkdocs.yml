site_name: natgrad_jax
theme: readthedocs
docs_dir: .
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/examples/
  !/notebooks/
  __pycache__/
plugins:
  - same-dir
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_source: false, show_root_heading: true, show_bases: false}
nav:
  - README.md
  - Search:
      - docs/search.md
      - docs/termination.md
      - docs/methods.md
      - docs/problems.md
      - docs/external.md
      - docs/checkpoints.md
      - docs/structure.md
      - docs/derivatives.md
      - docs/scale.md
      - docs/migrating.md
  - docs/optax.md
  - Geometry:
      - docs/families.md
      - docs/geometry.md
      - docs/toric.md
      - docs/errata.md
  - docs/plots.md
  - docs/benchmarks.md
  - docs/architecture.md
  - docs/api.md
  - CHANGELOG.md
