# `make docs` gathers the pages in docs_dir, adds those that are generated, and then runs MkDocs.
site_name: recordkit
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: { permalink: true }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_"]
            inherited_members: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - README.md
  - Tutorial: docs/tutorial.md
  - docs/live.md
  - Record:
      - docs/stacks.md
      - docs/simulators.md
      - docs/trainers.md
      - docs/recipes.md
      - docs/video.md
      - docs/episodes.md
      - docs/switching.md
      - docs/selecting.md
  - Scale up:
      - docs/parallel.md
      - docs/gpu.md
      - docs/long-runs.md
      - docs/disk.md
      - docs/failures.md
  - Log:
      - docs/loggers.md
      - docs/diagnostics.md
  - Understand:
      - docs/finding.md
      - docs/viewer.md
      - docs/comparing.md
      - docs/replay.md
  - Share:
      - docs/inspecting.md
      - docs/datasets.md
      - docs/privacy.md
  - Look up:
      - docs/api.md
      - docs/reference.md
      - docs/format.md
      - docs/performance.md
      - docs/tested.md
      - CHANGELOG.md
  - Develop:
      - CONTRIBUTING.md
      - docs/architecture.md
