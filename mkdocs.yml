# scripts/lint builds the manual with --strict, which turns every warning below into an error.
site_name: Roundel
site_dir: build/site
use_directory_urls: false # So that the pages work when opened as files.

theme:
  name: readthedocs
  highlightjs: false # The theme would load it from the internet.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/readme_links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [bindings/python]
          options:
            allow_inspection: false
            extensions: [scripts/api_reference.py]
            filters: public
            merge_init_into_class: true
            group_by_category: false
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            separate_signature: true
            line_length: 88
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Getting started:
      - getting-started/installation.md
      - getting-started/tutorial.md
  - Guides:
      - guides/migrating.md
      - guides/training.md
      - guides/distributed.md
      - guides/trainers.md
      - guides/tensorflow.md
      - guides/jax.md
      - guides/collectives.md
      - guides/elastic.md
      - guides/respawn.md
      - guides/gpu.md
      - guides/running.md
      - guides/clusters.md
      - guides/engines.md
      - guides/timeline.md
      - guides/troubleshooting.md
  - Reference:
      - Python API:
          - reference/api/index.md
          - reference/api/common.md
          - reference/api/torch.md
          - reference/api/tensorflow.md
          - reference/api/keras.md
          - reference/api/jax.md
          - reference/api/numpy.md
      - reference/c.md
      - reference/launcher.md
      - reference/settings.md
      - reference/errors.md
      - reference/limits.md
      - reference/formats.md
      - reference/performance.md
      - reference/security.md
  - Internals:
      - internals/architecture.md
      - internals/development.md
