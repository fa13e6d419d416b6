site_name: torchaug_ext
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from disk

theme:
  name: material
  font: false  # the default loads fonts from a third party
  features: [content.code.copy, navigation.sections, navigation.footer, toc.follow]
extra_css: [api/style.css]

nav:
  - Home: index.md
  - Getting started: [install.md, tutorial.md, migration.md, albumentations.md]
  - Guides:
      [classification.md, detection.md, flow.md, loading.md, files.md, gpu.md, pipelines.md, writing.md, references.md]
  - Internals: [performance.md, architecture.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# It generates api/, and appends it to nav.
hooks: [apidocs/hooks.py]

plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [apidocs.docstrings]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # tests/test_api_reference.py compares them with the real signatures
            docstring_section_style: list
            line_length: 88
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            signature_crossrefs: true
