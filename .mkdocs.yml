site_name: sk_textcnn
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - 快速上手: quickstart-zh.md
  - Tutorial: tutorial.md
  - guide.md
  - recipes.md
  - chinese.md
  - vectors.md
  - unlabelled.md
  - incremental.md
  - tuning.md
  - explanations.md
  - deployment.md
  - export.md
  - cli.md
  - api.md
  - format.md
  - benchmarks.md
  - design.md
  - changelog.md
