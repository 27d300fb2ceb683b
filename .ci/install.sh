#!/usr/bin/env bash
# Checks that programs outside the checkout can get the modules at HEAD, from a
# git URL and from module zips, and run. Uncommitted changes play no part.
#
# It changes no git or Go configuration, and only reads the shared module cache.
set -euo pipefail

ci=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=.ci/install/common.sh
source "$ci/install/common.sh"

[[ $# == 0 ]] || fail "there are no arguments; to re-pin, run .ci/install/pin.sh COMMIT"
[[ $(git -C "$checkout" rev-parse --is-shallow-repository) == false ]] ||
	fail "the clone is shallow, and the pinned commits need history: run git fetch --unshallow"

work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

# Go finds a commit only through a branch, which a detached HEAD lacks.
repo=$work/repo
git init --quiet --initial-branch=main "$repo"
git -C "$repo" fetch --quiet --no-tags --update-head-ok "$checkout" HEAD:main
git -C "$repo" reset --quiet --hard
head=$(git -C "$repo" rev-parse HEAD)
head_version=$(pseudo_version "$head")

# Other modules come from the shared cache if it has them, or else as usual.
third_party=file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)
go -C "$ci/install" build -o "$work/modproxy" ./modproxy

# Prints a list of Go's with one more entry at its front.
extended() {
	local list
	list=$(go env "$1")
	echo "$2${list:+,$list}"
}

# Each source sets what docs/operating.md tells users to.
use_git() {
	local n=${GIT_CONFIG_COUNT:-0}
	export "GIT_CONFIG_KEY_$n=url.file://$repo.insteadOf" "GIT_CONFIG_VALUE_$n=https://$module" GIT_CONFIG_COUNT=$((n + 1))
	GONOPROXY=$(extended GONOPROXY "$module")
	GOPROXY=$third_party
	export GONOPROXY GOPROXY
}

use_zips() {
	GOVCS=$(extended GOVCS "$module:off") # A missing zip is an error, and no reason to try git.
	export GOVCS GONOPROXY=none GOPROXY=file://$work/zips,$third_party
}

# install SOURCE PROGRAM ROOT_VERSION QUERY...
# Gets the queries in a new module, and runs the program against that root.
install() (
	local source=$1 program=$2 want=$3 got
	shift 3
	echo "install: $program, from $source: $*"
	"use_$source"
	GONOSUMDB=$(extended GONOSUMDB "$module")
	# -trimpath lets the build cache serve every run, though the module cache is new.
	export GONOSUMDB GOPATH=$work/go-$source GOMODCACHE=$work/go-$source/mod GOWORK=off GOFLAGS="${GOFLAGS:-} -trimpath"

	cd "$(mktemp -d "$work/program-$source-XXXXXX")"
	cp "$ci/install/testdata/$program/main.go" .
	quietly go mod init example.test/program
	# Under a GONOPROXY, go get looks for a nested module only in a root that it has cached.
	[[ $source == git ]] || quietly go mod download "$@"
	quietly go get "$@"
	quietly go mod tidy
	got=$(go list -m -f '{{.Version}}' "$module")
	[[ $got == "$want" ]] || fail "$program got the root at $got, and not at $want"
	go run . || fail "$program does not run against the root at $want; if its API is too old, run .ci/install/pin.sh HEAD"
	grep "^$module" go.sum >>"$work/sums-$source"
)

# Installs the server's commands from git, with the modules that server/go.mod pins, and runs them.
install_commands() (
	echo "install: the commands, from git"
	use_git
	GONOSUMDB=$(extended GONOSUMDB "$module")
	export GONOSUMDB GOPATH=$work/go-git GOMODCACHE=$work/go-git/mod GOBIN=$work/bin GOFLAGS="${GOFLAGS:-} -trimpath"

	cd "$work"
	(quietly go install "$module/server/cmd/rediscaps@$head" "$module/server/cmd/limitador-server@$head") ||
		fail "the commands do not build; if an API is too old, run .ci/install/pin.sh HEAD"
	quietly bin/rediscaps check "$repo/server/examples/limits.yaml"
	quietly bin/limitador-server --help
)

quietly() {
	"$@" >"$work/log" 2>&1 || {
		cat "$work/log" >&2
		fail "$* failed"
	}
}

# Prints the root's version that a nested module requires, if that is in history.
pin_of() {
	local pin
	pin=$(requirements "$repo/$1/go.mod" | awk -v module="$module" '$1 == module { print $2 }')
	if ! git -C "$repo" merge-base --is-ancestor "${pin##*-}" HEAD 2>/dev/null || [[ $(pseudo_version "${pin##*-}") != "$pin" ]]; then
		fail "$1 requires the root at '$pin', which is no commit in HEAD's history: run .ci/install/pin.sh HEAD"
	fi
	[[ $pin < $head_version ]] || fail "Go takes HEAD, $head_version, for older than $1's root, $pin: make a later commit"
	echo "$pin"
}

# publish DIR VERSION
publish() { "$work/modproxy" -repo "$repo" -out "$work/zips" -dir "$1" -version "$2"; }

publish . "$head_version"
install git root "$head_version" "$module@$head"
install zips root "$head_version" "$module@$head_version"

for path in "$repo"/contrib/*/go.mod; do
	name=$(basename "$(dirname "$path")")
	contrib=$module/contrib/$name
	[[ -f $ci/install/testdata/$name/main.go ]] || fail "contrib/$name needs a program in .ci/install/testdata/$name"
	pin=$(pin_of "contrib/$name")
	publish "contrib/$name" "$head_version"
	publish . "$pin"

	install git "$name" "$head_version" "$module@$head" "$contrib@$head"
	install zips "$name" "$head_version" "$module@$head_version" "$contrib@$head_version"
	# Users ignore our replace lines, so alone it gets the root that it pins.
	install git "$name" "$pin" "$contrib@$head"
	install zips "$name" "$pin" "$contrib@$head_version"
done

pin_of server >/dev/null
install_commands

diff <(sort -u "$work/sums-git") <(sort -u "$work/sums-zips") || fail "git and the zips give different checksums"
echo "install: ok at $head_version"
