#!/usr/bin/env bash
# A session from the shell. The server describes its own API, so grpcurl needs no proto file.

set -euo pipefail
export EXECUTOR_TOKEN=${EXECUTOR_TOKEN:-}

call() { # Reads the request from stdin, which keeps the session's id out of process listings.
  grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${EXECUTOR_TOKEN}' -d @ \
    "${EXECUTOR_ADDRESS:-127.0.0.1:50051}" "executor.v1.ExecutorService/$1"
}

session=$(call CreateSession <<< '{}' | sed -n 's/.*"id": "\(.*\)".*/\1/p')
for code in 'x = 6' 'x / 0' 'x * 7'; do
  call Execute <<< "{\"session_id\": \"$session\", \"code\": \"$code\"}"
done
call DeleteSession <<< "{\"session_id\": \"$session\"}"
