site_name: symrl
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Getting started:
      - tutorial.md
      - concepts.md
      - agents.md
      - migrating.md
  - Tasks:
      - environments.md
      - graph-environments.md
      - controllers.md
      - discrete.md
      - memory.md
      - images.md
      - goals.md
      - recorded-data.md
  - Algorithms:
      - own-agent.md
      - replay.md
      - keras.md
      - defaults.md
  - Runs:
      - runs.md
      - command-line.md
      - watching.md
      - sweeps.md
      - workers.md
      - deployment.md
  - Reference:
      - architecture.md
      - backends.md
      - benchmarks.md
      - options.md
      - reference.md
