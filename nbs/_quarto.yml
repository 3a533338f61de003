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
          - api/00_errors.ipynb
          - section: System
            contents: api/1_system/*
          - section: Planning
            contents: api/2_planning/*
          - section: Work
            contents: api/3_work/*
          - api/01_registry.ipynb
          - section: Analysis
            contents: api/4_analysis/*
          - section: Snapshot
            contents: api/5_snapshot/*
          - section: Executors
            contents: api/6_executors/*
          - section: Engine
            contents: api/7_engine/*
          - section: Adapters
            contents: api/8_adapters/*
          - section: Resuming
            contents: api/21_resume/*
          - section: Top-level modules
            contents:
              - api/02_caching.ipynb
              - api/08_stages.ipynb
              - api/09_tuning.ipynb
              - api/10_torch_loader.ipynb
              - api/11_loaders.ipynb
              - api/12_dataloaders.ipynb
              - api/13_applications.ipynb
              - api/14_callbacks.ipynb
              - api/15_patching.ipynb
              - api/16_torch_switch.ipynb
              - api/17_fastai_switch.ipynb
              - api/18_switch.ipynb
              - api/19_running.ipynb
              - api/22_resuming.ipynb
              - api/23_portable.ipynb
              - api/24_diagnosis.ipynb
              - api/25_demo.ipynb
              - api/26_cli.ipynb
              - api/27_main.ipynb
              - api/28_init.ipynb

metadata-files: [nbdev.yml]
