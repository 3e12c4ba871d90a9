#!/bin/bash
# Usage: action.sh plan|install|run|finish
# The steps of action.yml, which passes everything through the environment.
#
# GitHub's cache is read and written as the runner's user, and loses owners and holes. So the part of
# the state directory that may be shared goes into it as one tar file, which root makes and unpacks.

# shellcheck disable=SC2153 # action.yml sets the variables in upper case

# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/../../scripts/lib.sh"

readonly CACHED=$RUNNER_TEMP/blastwall-cache

output() { printf '%s=%s\n' "$1" "$2" >>"$GITHUB_OUTPUT"; }

# choice NAME VALUE [MORE]: prints `true`, `false` or MORE.
choice() {
    local value=${2//[[:space:]]/}
    [[ ${value,,} =~ ^(true|false${3:+|$3})$ ]] || die "the input $1 must be true or false${3:+, or $3}"
    printf '%s' "${value,,}"
}

# What a cached binary and its snapshots depend on.
fingerprint() {
    printf '%s\n' "$INPUT_CACHE_KEY" "${INPUT_URL:+client}" "$(uname -rm)"
    [[ -n $INPUT_URL ]] || grep -m3 -E '^(vendor_id|model name|flags)' /proc/cpuinfo
    if [[ -n $INPUT_BINARY ]]; then
        sha256sum <"$INPUT_BINARY"
    else
        (cd "$REPO" && find Cargo.* cli daemon guest-agent images migrations oci protocol -type f -print0 |
            LC_ALL=C sort -z | xargs -0 sha256sum)
    fi
}

plan() {
    local trusted cache keep_failed job prefix
    trusted=$(choice trusted "$INPUT_TRUSTED" auto)
    cache=$(choice cache "$INPUT_CACHE")
    keep_failed=$(choice keep-failed "$INPUT_KEEP_FAILED")
    if [[ $trusted == auto ]]; then
        trusted=false
        [[ -n $INPUT_REF || ! $GITHUB_EVENT_NAME =~ ^(push|schedule|workflow_dispatch)$ ]] || trusted=true
    fi
    [[ -z $INPUT_BINARY || -x $INPUT_BINARY ]] || die "the input binary names no program"
    prefix=blastwall-$(fingerprint | sha256sum | cut -c1-24)-
    job=$(mktemp -d -p "$RUNNER_TEMP" blastwall.XXXXXX)
    output trusted "$trusted"
    output cache "$cache"
    output keep-failed "$keep_failed"
    output cache-path "$CACHED"
    output key-prefix "$prefix"
    output key "$prefix$GITHUB_RUN_ID-${job##*.}"
    output job "$job"
}

install_blastwall() {
    mkdir -p "$CACHED"
    if [[ -n $INPUT_BINARY ]]; then
        ln -s "$(realpath -- "$INPUT_BINARY")" "$JOB/blastwall"
    else
        if [[ ! -x $CACHED/blastwall ]]; then
            build_release
            install "$BLASTWALL" "$CACHED/blastwall"
            touch "$JOB/uncached"
        fi
        ln -s "$CACHED/blastwall" "$JOB/blastwall"
    fi
    [[ -z $INPUT_URL ]] || return 0
    install_host_packages python3
    # State that was here is newer than the cache's, and may hold what was made with secrets.
    if as_root test -e "$INPUT_STATE_DIR"; then return; fi
    touch "$JOB/own-state"
    if [[ ! -f $CACHED/state.tar ]]; then
        touch "$JOB/uncached"
        return
    fi
    local partial
    as_root mkdir -p -- "$(dirname -- "$INPUT_STATE_DIR")"
    partial=$(as_root mktemp -d -- "${INPUT_STATE_DIR%/}.XXXXXX")
    if as_root tar --extract --numeric-owner --same-permissions -f "$CACHED/state.tar" -C "$partial"; then
        as_root chmod 755 -- "$partial"
        as_root mv -T -- "$partial" "$INPUT_STATE_DIR"
    else
        say "the cached state is damaged; starting without it"
        as_root rm -rf -- "$partial"
        touch "$JOB/uncached"
    fi
}

# commit_of REF: fetches it unless it is a commit's id that is here already.
commit_of() {
    local git=(git -C "$INPUT_DIRECTORY") depth=() header=extraheader login
    if [[ $1 =~ ^[0-9a-f]{40,64}$ ]] && "${git[@]}" cat-file -e "$1^{commit}" 2>/dev/null; then
        printf '%s' "$1"
        return
    fi
    [[ $("${git[@]}" rev-parse --is-shallow-repository) == false ]] || depth=(--depth=1)
    header=http.$GITHUB_SERVER_URL/.$header login=$(printf 'x-access-token:%s' "$INPUT_TOKEN" | base64 -w0)
    # The empty value drops a header that the checkout left, since two are refused.
    GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=$header GIT_CONFIG_VALUE_0='' \
        GIT_CONFIG_KEY_1=$header GIT_CONFIG_VALUE_1="Authorization: Basic $login" \
        "${git[@]}" fetch --quiet --no-tags --no-recurse-submodules "${depth[@]}" -- origin "$1" >&2 ||
        die "cannot fetch the commit to test, or its base" "check the inputs ref, base and token"
    "${git[@]}" rev-parse --verify 'FETCH_HEAD^{commit}'
}

run() {
    local ref=$INPUT_REF commit host hosts
    local command=("$JOB/blastwall" ci --json "--file=$INPUT_FILE" "--env-file=$JOB/env"
        "--artifacts=$JOB/artifacts" "--receipt=$JOB/receipt.json")
    printf '%s\n' "$INPUT_ENV" >"$JOB/env"
    [[ -n $ref || $GITHUB_EVENT_NAME != pull_request_target ]] || ref=$PULL_REQUEST_HEAD
    if [[ -n $ref ]]; then
        commit=$(commit_of "$ref")
        command+=("--ref=$commit")
    fi
    if [[ $TRUSTED == true ]]; then
        command+=(--trusted)
    else
        commit=$(commit_of "$INPUT_BASE")
        command+=("--base=$commit")
    fi
    [[ -z $INPUT_GROUP ]] || command+=("--group=$INPUT_GROUP")
    [[ $KEEP_FAILED == false ]] || command+=(--keep-failed)
    if [[ -n $INPUT_URL ]]; then
        export BLASTWALL_URL=$INPUT_URL BLASTWALL_API_KEY=$INPUT_API_KEY
    else
        read -rd '' -a hosts <<<"$INPUT_ALLOW_PRIVATE" || true
        for host in "${hosts[@]}"; do command+=("--allow-private=$host"); done
        command+=("--state-dir=$INPUT_STATE_DIR")
        export DOCKER_CONFIG=${DOCKER_CONFIG:-$HOME/.docker}
        ((EUID == 0)) ||
            command=(sudo "--preserve-env=DOCKER_CONFIG,http_proxy,https_proxy,no_proxy" -- "${command[@]}")
    fi
    # A cancelled job signals only this process.
    exec "${command[@]}" -- "$INPUT_DIRECTORY" >"$JOB/run.json"
}

# field NAME: of the run. The indentation tells it from the fields of its parts.
field() { sed -nE "s/^  \"$1\": \"([a-z0-9]+)\",?\$/\\1/p" "$JOB/run.json"; }

finish() {
    [[ -e $JOB/run.json ]] || return 0
    local id state owner
    id=$(field id) state=$(field state) owner=$(id -u):$(id -g)
    output id "$id"
    output state "$state"
    [[ -n $INPUT_URL ]] || as_root chown -hR "$owner" "$JOB"

    # Under pull_request_target, an untrusted job could write the default branch's cache.
    [[ $TRUSTED == true && $USE_CACHE == true && $state =~ ^(passed|failed)$ ]] || return 0
    if [[ -e $JOB/own-state ]]; then
        [[ -e $JOB/uncached ]] || grep -q '^ *"cache": "saved"' "$JOB/run.json" || return 0
        # The lock is free once the private daemon has gone.
        if ! as_root flock --wait 60 "$INPUT_STATE_DIR/helper.lock" \
            python3 -I "$REPO/deploy/github-action/shareable.py" "$INPUT_STATE_DIR" >"$CACHED/state.tar"; then
            say "cannot pack the state directory, so it is not cached"
            rm -f "$CACHED/state.tar"
            return 0
        fi
    else
        [[ -e $JOB/uncached ]] || return 0
    fi
    output save true
}

case ${1-} in
plan | run | finish) "$1" ;;
install) install_blastwall ;;
*) die "usage: action.sh plan|install|run|finish" ;;
esac
