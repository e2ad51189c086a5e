site_name: normdispatch
site_dir: build/site
theme: readthedocs
markdown_extensions:
  - tables
  - fenced_code
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guide:
      - guide/faulty-device.md
      - guide/paddleocr.md
      - guide/half-precision.md
      - guide/speed.md
      - guide/own-op.md
      - guide/backend.md
      - guide/troubleshooting.md
  - Reference:
      - reference/ops.md
      - reference/batch-norm.md
      - reference/settings.md
      - reference/enable.md
      - reference/commands.md
      - reference/contract.md
      - reference/patching.md
      - reference/model-families.md
      - reference/devices.md
      - reference/benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/guard.md
      - internals/gradients.md
      - internals/kernel-table.md
      - internals/kernels.md
