site_name: jaxreplay
site_description: Experience replay for reinforcement learning, as pure JAX functions.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Quickstart: index.md
  - Replay:
      - Episode ends: episodes.md
      - Samplers and views: sampling.md
      - Keeping a random sample or the best records: archive.md
      - Your own sampler or view: custom.md
      - Memory and donation: memory.md
      - From Python and from threads: replay.md
      - Inspecting a buffer: inspecting.md
      - Several devices: devices.md
      - Saving: saving.md
      - Datasets: datasets.md
      - Robot datasets: robots.md
  - Envs:
      - Collecting: collector.md
      - Writing a policy: policies.md
      - Pure-JAX envs: jax-envs.md
      - Multi-agent envs: multi-agent.md
      - Background actors: actors.md
  - Algorithms:
      - Recipes: recipes.md
      - Goals: goals.md
      - Learning from demonstrations: imitation.md
      - On-policy: on-policy.md
      - Examples: examples.md
  - Reference:
      - API index: api.md
      - API reference: reference.md
      - Coming from another library: migrating.md
      - FAQ: faq.md
      - Limits: limits.md
      - A folder's format: folder-format.md
      - Performance: performance.md
      - Architecture and contributing: architecture.md

exclude_docs: "*.py"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
