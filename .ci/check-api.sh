#!/usr/bin/env bash
# Fails if a program written against the commit in .ci/released could stop
# compiling. It needs apidiff on the PATH, and git's history.
set -euo pipefail
cd "$(dirname "$0")/.."

released=$(<.ci/released)
git cat-file -e "$released" 2>/dev/null || {
  echo "This clone lacks the released commit, $released. If it is shallow, run git fetch --unshallow." >&2
  exit 1
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git archive --prefix=source/ "$released" | tar -x -C "$work"

status=0
# The list is the release's, so that a module that has gone fails too.
for gomod in "$work"/source/go.mod "$work"/source/contrib/*/go.mod; do
  old=$(dirname "$gomod")
  module=$(go -C "$old" list -m)
  (cd "$old" && apidiff -m -w "$work/api" "$module")
  # apidiff exits with 0 whatever it finds.
  breaks=$(cd ".${old#"$work/source"}" && apidiff -m -incompatible "$work/api" "$module" 2>"$work/log") || {
    cat "$work/log" >&2
    exit 1
  }
  if [[ -n $breaks ]]; then
    printf '%s breaks the API of %.7s:\n%s\n' "$module" "$released" "$breaks"
    status=1
  else
    printf '%s keeps the API of %.7s\n' "$module" "$released"
  fi
done
exit "$status"
