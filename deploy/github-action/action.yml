name: Blastwall
description: Test a commit in a Firecracker microVM, as its blastwall.toml says

inputs:
  directory:
    description: The checkout, or a directory in it
    default: .
  file:
    description: The run's description, relative to the directory
    default: blastwall.toml
  ref:
    description: >-
      The commit to test; it is fetched if it is missing. By default the files on disk, but under
      pull_request_target the pull request's head
  base:
    description: The commit that describes an untrusted run
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.sha }}
  trusted:
    description: >-
      true, false, or auto, which trusts push, schedule and workflow_dispatch events when no ref is given
    default: auto
  group:
    description: A concurrency group on a shared daemon, in which a new run cancels the old
  env:
    description: NAME=VALUE lines for every step. The tested code reads them, so put no secret here
  keep-failed:
    description: true keeps a snapshot of a failed step, on a daemon that outlives the job
    default: "false"
  token:
    description: For fetching ref and base. It never enters the sandbox
    default: ${{ github.token }}
  url:
    description: A daemon to use, in place of a private one on the runner
  api-key:
    description: The key for that daemon
  allow-private:
    description: Hosts at non-public addresses that the private daemon may reach, one a line
  state-dir:
    description: The private daemon's state. Root must own every directory above it
    default: /var/lib/blastwall-action
  cache:
    description: false turns off the use of GitHub's cache
    default: "true"
  cache-key:
    description: Change it to start from an empty cache, and so from Debian's current packages
    default: v1
  binary:
    description: A blastwall binary. By default one is built from the action's source, and cached

outputs:
  id:
    description: The run's id
    value: ${{ steps.finish.outputs.id }}
  state:
    description: passed, failed, errored or cancelled
    value: ${{ steps.finish.outputs.state }}
  artifacts:
    description: The directory that holds the artifacts
    value: ${{ steps.plan.outputs.job }}/artifacts
  receipt:
    description: The receipt, as a JSON file
    value: ${{ steps.plan.outputs.job }}/receipt.json

# No expression stands in a script, where a branch's name could become a command.
runs:
  using: composite
  steps:
    - id: plan
      shell: bash
      run: exec "$GITHUB_ACTION_PATH/action.sh" plan
      env:
        INPUT_BINARY: ${{ inputs.binary }}
        INPUT_CACHE: ${{ inputs.cache }}
        INPUT_CACHE_KEY: ${{ inputs.cache-key }}
        INPUT_KEEP_FAILED: ${{ inputs.keep-failed }}
        INPUT_REF: ${{ inputs.ref }}
        INPUT_TRUSTED: ${{ inputs.trusted }}
        INPUT_URL: ${{ inputs.url }}

    - if: steps.plan.outputs.cache == 'true'
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.plan.outputs.cache-path }}
        key: ${{ steps.plan.outputs.key }}
        restore-keys: ${{ steps.plan.outputs.key-prefix }}

    - shell: bash
      run: exec "$GITHUB_ACTION_PATH/action.sh" install
      env:
        INPUT_BINARY: ${{ inputs.binary }}
        INPUT_STATE_DIR: ${{ inputs.state-dir }}
        INPUT_URL: ${{ inputs.url }}
        JOB: ${{ steps.plan.outputs.job }}

    - shell: bash
      run: exec "$GITHUB_ACTION_PATH/action.sh" run
      env:
        INPUT_ALLOW_PRIVATE: ${{ inputs.allow-private }}
        INPUT_API_KEY: ${{ inputs.api-key }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_DIRECTORY: ${{ inputs.directory }}
        INPUT_ENV: ${{ inputs.env }}
        INPUT_FILE: ${{ inputs.file }}
        INPUT_GROUP: ${{ inputs.group }}
        INPUT_REF: ${{ inputs.ref }}
        INPUT_STATE_DIR: ${{ inputs.state-dir }}
        INPUT_TOKEN: ${{ inputs.token }}
        INPUT_URL: ${{ inputs.url }}
        JOB: ${{ steps.plan.outputs.job }}
        KEEP_FAILED: ${{ steps.plan.outputs.keep-failed }}
        PULL_REQUEST_HEAD: ${{ github.event.pull_request.head.sha }}
        TRUSTED: ${{ steps.plan.outputs.trusted }}

    - id: finish
      if: always() && steps.plan.outputs.job != ''
      shell: bash
      run: exec "$GITHUB_ACTION_PATH/action.sh" finish
      env:
        INPUT_STATE_DIR: ${{ inputs.state-dir }}
        INPUT_URL: ${{ inputs.url }}
        JOB: ${{ steps.plan.outputs.job }}
        TRUSTED: ${{ steps.plan.outputs.trusted }}
        USE_CACHE: ${{ steps.plan.outputs.cache }}

    - if: always() && steps.finish.outputs.save == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.plan.outputs.cache-path }}
        key: ${{ steps.plan.outputs.key }}
