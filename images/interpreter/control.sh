#!/bin/sh
# The template's `start` and `after_clone`.

case ${1-} in
serve)
    # The sandbox's code may kill the server, as `pkill python` does. A failure of its own is final.
    while :; do
        /usr/bin/python3 -I -m blastwall_interpreter
        status=$?
        [ $status -gt 128 ] || exit $status
        sleep 1
    done
    ;;
reseed)
    # 7: no server is listening, and the kernels of the next one draw seeds of their own.
    /usr/bin/curl -q --silent --show-error --fail --noproxy '*' -X POST http://127.0.0.1:49999/reseed || [ $? = 7 ]
    ;;
*)
    echo "usage: $0 serve|reseed" >&2
    exit 2
    ;;
esac
