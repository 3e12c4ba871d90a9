# shellcheck shell=sh
# Fetches $REF, and $BASE if set, into ./tree, and prints their commits. Copies $FILE from the one
# that $FROM names to ./description, or exits with 3. $TOKEN is a placeholder.
set -e
git init --quiet --template= --initial-branch=main tree
cd tree
git remote add -- origin "$URL"
export GIT_TERMINAL_PROMPT=0
if [ -n "$TOKEN" ]; then
    pair=$(printf '%s:%s' "$LOGIN" "$TOKEN" | base64 -w0)
    export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=http.extraHeader
    export GIT_CONFIG_VALUE_0="Authorization: Basic $pair"
fi

fetch() {
    git fetch --quiet --no-auto-maintenance "$HISTORY" -- origin "+$1:refs/blastwall/$2"
    git rev-parse --verify "refs/blastwall/$2^{commit}"
    if [ "$FROM" = "$2" ]; then
        git cat-file blob "refs/blastwall/$2:$FILE" >../description || exit 3
    fi
}

# The base comes first, so that its file is read before anything of the ref is here.
if [ -n "$BASE" ]; then fetch "$BASE" base; fi
fetch "$REF" head
