#!/usr/bin/env bash
# go mod tidy for this module, with the same arguments. The plain command ignores
# go.work, and would download this project's other modules instead of using the checkout's.
set -euo pipefail
cd "$(dirname "$0")"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp go.mod go.sum "$work"
mapfile -t replaced < <(awk '$1 == "replace" { print $2 "=" $4 }' go.work)

export GOWORK=off
go mod edit "${replaced[@]/#/-replace=}" "$work/go.mod"
go mod tidy -modfile "$work/go.mod" "$@"
replaced=("${replaced[@]%=*}")
go mod edit "${replaced[@]/#/-dropreplace=}" "$work/go.mod"
cp "$work/go.mod" "$work/go.sum" .
