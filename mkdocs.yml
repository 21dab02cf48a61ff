# For Zensical, which reads MkDocs' format. tools/manual.py fills docs_dir.
site_name: xlarray
site_description: An array engine with XLA's data model
docs_dir: build/manual
site_dir: build/site
validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false # the default fonts come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra:
  polyfills: [assets/iframe-worker.js]
extra_javascript: [assets/copy-code.js]

plugins:
  - offline # links name files and the search index is a script, so the site needs no server
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            extensions: ["tools/manual.py:FenceExamples", "tools/manual.py:UnquoteAliases"]
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Guides:
      - guides/feed-a-model.md
      - guides/save-a-training-run.md
      - guides/edit-a-checkpoint.md
      - guides/make-a-gguf.md
      - guides/quantize-for-vllm.md
      - guides/checkpoint-to-model.md
      - guides/split-a-model.md
      - guides/find-what-fills-memory.md
      - guides/find-a-nan.md
  - Models:
      - reference/checkpoints.md
      - reference/sources.md
      - reference/saving.md
      - reference/state.md
      - reference/gguf.md
      - reference/schemes.md
      - reference/adapters.md
  - Arrays:
      - reference/lazy.md
      - reference/literals.md
      - reference/conversion.md
      - reference/quantization.md
      - reference/shapes.md
      - reference/arrays.md
      - reference/dask.md
      - reference/xla-names.md
  - HLO:
      - reference/dumps.md
      - reference/hlo.md
      - reference/evaluating.md
  - API:
      - api/xlarray.md
      - api/xlarray.algebra.md
      - api/xlarray.checkpoint.md
      - api/xlarray.hlo.md
      - api/aliases.md
      - api/commands.md
  - Specifications:
      - specifications/hash.md
      - specifications/split-folders.md
      - specifications/saved-trees.md
  - The project:
      - CHANGELOG.md
      - performance.md
      - architecture.md
      - guides/write-a-kernel.md
      - guides/test-a-change.md
