# Keep this file in a project of its own, and name it under Settings > CI/CD > General pipelines, so
# that a merge request cannot change it. The runner needs git and the blastwall binary.
#
# Set these under Settings > CI/CD > Variables:
#   BLASTWALL_URL          the daemon
#   BLASTWALL_API_KEY      masked; a key with the scope runs
#   BLASTWALL_TRUSTED_KEY  masked and protected; a key of the same tenant with runs and trusted_runs

.blastwall:
  interruptible: true
  variables:
    # The commit is read straight from git, so none of its files reach the runner's disk.
    GIT_STRATEGY: clone
    GIT_CHECKOUT: "false"
  artifacts:
    when: always
    paths: [results]
    reports:
      junit: results/artifacts/**/*.xml

merge-request:
  extends: .blastwall
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    # The target's tip, since the author chooses where the branch forked.
    - git fetch --quiet --depth=1 origin "+refs/heads/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME:refs/blastwall/base"
    - >-
      blastwall ci --ref "$CI_COMMIT_SHA" --base refs/blastwall/base
      --group "$CI_PROJECT_ID-mr-$CI_MERGE_REQUEST_IID"
      --artifacts results/artifacts --receipt results/receipt.json

default-branch:
  extends: .blastwall
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - >-
      BLASTWALL_API_KEY="$BLASTWALL_TRUSTED_KEY" blastwall ci --ref "$CI_COMMIT_SHA" --trusted
      --group "$CI_PROJECT_ID-$CI_COMMIT_REF_SLUG"
      --artifacts results/artifacts --receipt results/receipt.json
