# Save as .github/workflows/gate.yml, with the Makefile at the repository's root.
name: gate
on: pull_request
permissions:
  contents: read
  pull-requests: write

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # It pins qplan, as `qplan @ git+URL@TAG`: another release may predict other figures.
      - run: pip install -r requirements.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/qplan/builds
          key: qplan-${{ github.sha }}
          restore-keys: qplan-
      - run: make gate
      - name: Show the comparison
        if: ${{ !cancelled() && hashFiles('diff.md') != '' }}
        run: cat diff.md >> "$GITHUB_STEP_SUMMARY"
      # A fork's token cannot comment.
      - name: Comment on the pull request
        if: ${{ !cancelled() && hashFiles('diff.md') != '' && !github.event.pull_request.head.repo.fork }}
        run: gh pr comment "$NUMBER" --body-file diff.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
      - uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: build
