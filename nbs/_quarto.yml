project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    css: styles.css
    grid:
      sidebar-width: 220px
      body-width: 1000px
      margin-width: 160px

website:
  title: winloaders
  search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: How to
        contents:
          - 01_moving.ipynb
          - 02_running.ipynb
          - 03_broken.ipynb
          - 04_slow.ipynb
          - 05_caching.ipynb
          - 06_resuming.ipynb
          - 07_torch.ipynb
          - 07b_troubleshooting.ipynb
      - section: Reference
        contents:
          - 10_reference.ipynb
          - 11_checking.ipynb
          - 12_workers.ipynb
          - 13_libraries.ipynb
          - 14_speed.ipynb
          - 08_contributing.ipynb
      - section: Internals
        contents:
          - api/package.ipynb
          - section: The core
            contents: api/core/**
          - section: For torch
            contents: api/for_torch/**
          - section: For fastai
            contents: api/for_fastai/**
          - section: Images
            contents: api/images/**
          - section: The cache
            contents: api/cache/**
          - section: Resuming
            contents: api/resume/**
          - section: Skipping
            contents: api/skipping/**
          - section: Profiling
            contents: api/profiling/**
          - section: Running unedited
            contents: api/run/**
          - api/features.ipynb
          - api/options.ipynb
          - api/errors.ipynb
          - api/registry.ipynb
          - api/portable.ipynb
          - api/cli.ipynb
          - api/diagnosis.ipynb
          - api/demo.ipynb
          - api/main.ipynb

metadata-files: [nbdev.yml]
