# Save as .github/workflows/test.yml, and name your copy of Blastwall in place of example/blastwall.
name: Test

on:
  push:
    branches: [main]
  # This file then comes from your own branch, so a pull request cannot change it. Add no step that
  # checks out or runs the pull request's code: the action reads it straight from git.
  pull_request_target:

permissions:
  contents: read

concurrency:
  group: test-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: test
        uses: example/blastwall/deploy/github-action@main
      - if: ${{ !cancelled() && steps.test.outputs.id != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: |
            ${{ steps.test.outputs.artifacts }}
            ${{ steps.test.outputs.receipt }}
