# Measures each commit of main, keeps the results on the branch `benchmarks`, and publishes asv's
# site. In the repository's settings, the source of GitHub Pages must be "GitHub Actions".
name: Dashboard

on:
  push:
    branches: [main]
  workflow_dispatch:

concurrency: dashboard

jobs:
  measure:
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Fetch the earlier results
        run: |
          if git rev-parse --verify --quiet origin/benchmarks; then
            git worktree add .asv/results benchmarks
          else
            git worktree add --orphan -b benchmarks .asv/results
          fi
      # asv draws one line for each host name, and every runner has a new one.
      - run: sudo hostname github
      # The checkpoint benchmarks need more disk than a hosted runner has.
      - run: make dashboard BENCH='^(?!checkpoints|sources)'
      - name: Keep the results
        working-directory: .asv/results
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email 'github-actions[bot]@users.noreply.github.com'
          git add --all
          git commit --message "Measure $GITHUB_SHA"
          git push origin benchmarks
      - uses: actions/upload-pages-artifact@v5
        with:
          path: .asv/html

  publish:
    needs: measure
    runs-on: ubuntu-latest
    permissions:
      id-token: write
      pages: write
    environment: github-pages
    steps:
      - uses: actions/deploy-pages@v5
