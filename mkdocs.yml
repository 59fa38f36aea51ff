site_name: pcir
site_description: Anomaly detection for histology that holds up at a hospital it has never seen.
use_directory_urls: false  # So that the pages open from a folder, with no server.
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: material
  font: false  # Its fonts would come from an outside host.
  palette: {primary: deep purple}
  features: [content.code.copy, navigation.sections]
extra:
  generator: false

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [models, training, serving]
          options:
            members_order: __all__
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false

nav:
  - Home: index.md
  - start.md
  - Make a model:
      - data.md
      - training.md
      - detectors.md
      - own-model.md
      - models.md
      - runtimes.md
  - Use it:
      - python.md
      - new-hospital.md
      - batch.md
      - slides.md
      - slide-formats.md
      - drift.md
  - Serve it:
      - serving.md
      - jobs.md
      - worklist.md
      - console.md
      - operations.md
      - deployment.md
      - monitoring.md
  - Improve it:
      - feedback.md
      - replacing.md
  - Evidence:
      - results.md
      - performance.md
      - experiments.md
  - Reference:
      - reference/python.md
      - reference/cli.md
      - reference/routes.md
      - reference/errors.md
      - reference/settings.md
      - reference/metrics.md
      - glossary.md
      - architecture.md
      - changelog.md
      - contributing.md
