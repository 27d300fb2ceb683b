# shellcheck shell=bash
# What install.sh and pin.sh share.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
module=$(awk '$1 == "module" { print $2 }' "$checkout/go.mod")

# A git hook sets these, and they would turn every git command to the checkout.
# shellcheck disable=SC2046 # a list of names
unset $(git rev-parse --local-env-vars | grep -v GIT_CONFIG)

fail() {
	echo "$(basename "$0"): $*" >&2
	exit 1
}

# Prints the version that Go gives to a commit in a repository without tags.
pseudo_version() {
	local hash time
	hash=$(git -C "$checkout" rev-parse --verify --quiet "$1^{commit}") || fail "'$1' is not a commit"
	time=$(TZ=UTC git -C "$checkout" log -1 --no-show-signature --format=%cd --date=format-local:%Y%m%d%H%M%S "$hash")
	echo "v0.0.0-$time-${hash:0:12}"
}

# Prints "path version" for each of this project's modules that a go.mod requires.
requirements() {
	sed 's/^require //' "$1" | awk -v module="$module" '($1 == module || index($1, module "/") == 1) && $2 ~ /^v/ { print $1, $2 }'
}
