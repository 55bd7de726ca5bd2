site_name: hipjax
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Concepts: [model.md, images.md, building-blocks.md]
  - How to:
      - training.md
      - sampling.md
      - image-files.md
      - commands.md
      - recognition.md
      - restoration.md
      - compression.md
      - scale.md
  - Reproductions: [experiments.md, templates.md, composition.md]
  - Reference: [reference.md, files.md, benchmarks.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
            docstring_options:
              warnings: false
