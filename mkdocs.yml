site_name: tdobjectives
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - quickstart.md
  - Losses: [concepts.md, objectives.md, advantages.md, your-own-parts.md, laws.md, audit.md, trace.md, splits.md, packing.md, language-models.md, agents.md]
  - Training: [command.md, ppo.md, own-task.md, grpo-command.md, data.md, environments.md, scaling.md, devices.md]
  - Other libraries: [torchrl.md, trl.md, trainers.md, migrating.md, versions.md]
  - Measurements: [performance.md, results.md]
  - api.md
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
