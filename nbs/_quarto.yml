project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

website:
  title: winloaders
  search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - 01_moving.ipynb
      - 02_strategies.ipynb
      - 03_registration.ipynb
      - 04_reproducibility.ipynb
      - 05_torch.ipynb
      - 06_speed.ipynb
      - 07_troubleshooting.ipynb
      - 08_contributing.ipynb
      - section: Internals
        contents: api/*

metadata-files: [nbdev.yml]
