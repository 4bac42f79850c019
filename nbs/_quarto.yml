project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [cosmo, offline.scss]
    css: styles.css
    include-after-body: pages.html
    toc: true
    code-overflow: wrap
    grid:
      body-width: 900px
    html-math-method:
      method: katex
      url: /katex/  # copied in by scripts/build_docs.sh; Quarto makes the address relative on each page

website:
  title: clair_nb
  page-navigation: true
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    header: "[The reproduction](/7_experiments/04_reproduction.ipynb) · [Reference](/8_look_up/04_reference.ipynb)"
    contents:  # scripts/site_build.py spells the patterns out
      - text: "Home"
        href: index.ipynb
      - section: "Start"
        contents: ["1_start/*.ipynb"]
      - section: "CLAIR"
        contents: ["2_clair/*.ipynb"]
      - section: "Sites"
        contents: ["3_sites/*.ipynb"]
      - section: "Your network"
        contents: ["4_network/*.ipynb"]
      - section: "The poster"
        contents: ["5_poster/*.ipynb"]
      - section: "Your data"
        contents: ["6_data/*.ipynb"]
      - section: "Experiments"
        contents: ["7_experiments/*.ipynb"]
      - section: "Look up"
        contents: ["8_look_up/*.ipynb", "8_look_up/changelog.qmd"]
      - section: "Reference by package"
        contents: ["8_look_up/api_*.qmd"]  # written by scripts/site_reference.py
      - text: "---"  # the chain of next pages ends here
      - section: "Internals"
        contents:
          - section: "Core"
            contents: ["9_internals/1_core/*.ipynb"]
          - section: "Networks"
            contents: ["9_internals/2_networks/*.ipynb"]
          - section: "The task loop"
            contents: ["9_internals/3_continual/*.ipynb"]
          - section: "The poster"
            contents: ["9_internals/4_poster/*.ipynb"]
          - section: "The classifier"
            contents: ["9_internals/5_classifier/*.ipynb"]
          - section: "Experiments"
            contents: ["9_internals/6_experiments/*.ipynb"]
          - section: "The command line"
            contents: ["9_internals/7_cli/*.ipynb"]
