site_name: jnd
site_description: A functional tensor toolkit on JAX, with PyTorch's numbers and files.
use_directory_urls: false  # So that the built pages open from disk.
exclude_docs: _build/
validation: {omitted_files: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_build/extensions.py]
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^replace$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start: index.md
  - Tutorial:
      - tutorial.md
      - recipes.md
      - pytorch.md
      - notebooks.md
      - comparison.md
  - Guides:
      - arrays.md
      - layers.md
      - training.md
      - jax.md
      - models.md
      - language-models.md
      - speech.md
      - small-models.md
      - files.md
      - torch-models.md
      - saved-models.md
      - export.md
      - devices.md
      - scaling.md
      - checkpoints.md
      - speed.md
  - Reference:
      - api/jnd.md
      - api/random.md
      - api/image.md
      - api/linalg.md
      - api/fft.md
      - api/special.md
      - api/nn.md
      - api/functional.md
      - api/init.md
      - api/training.md
      - api/io.md
      - api/models.md
      - api/porting.md
      - api/export.md
      - parity.md
      - architecture.md
