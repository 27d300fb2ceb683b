#!/usr/bin/env bash
# Makes the modules in contrib/, examples/ and server/ require this project's
# modules at one commit. Users ignore our replace lines, so run it, and commit the
# result, whenever one of them needs newer API. The commit must never be rewritten.
set -euo pipefail

# shellcheck source=.ci/install/common.sh
source "$(dirname "$0")/common.sh"

[[ $# == 1 ]] || fail "usage: .ci/install/pin.sh COMMIT"
version=$(pseudo_version "$1")
git -C "$checkout" merge-base --is-ancestor "$1" HEAD || fail "$1 is not in HEAD's history"

cd "$checkout"
edits=()
for file in $(git ls-files 'contrib/*/go.mod' 'examples/*/go.mod' server/go.mod); do
	while read -r path _; do
		required=.${path#"$module"}/go.mod
		git cat-file -e "$1:$required" 2>/dev/null || fail "$file requires $path, which $1 does not have"
		edits+=("$path $file")
	done < <(requirements "$file")
done

for edit in "${edits[@]}"; do
	read -r path file <<<"$edit"
	go mod edit -require="$path@$version" "$file"
	echo "$file: $path $version"
done

# Go orders the commits of one second by hash, so the next commit could pass for
# older than the one that it requires.
(($(date +%s) > $(git log -1 --no-show-signature --format=%ct "$1"))) || sleep 1
