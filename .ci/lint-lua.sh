#!/usr/bin/env bash
# Runs luacheck on each script in lua/ as Redis gets it: with the files that its
# "-- include: a, b" lines name, which internal/script puts in their place in the same way.
set -euo pipefail
cd "$(dirname "$0")/.."

includes_of() { sed -n 's/^-- include: //p' "$@" | tr ',' ' '; }

# add NAME appends lua/NAME.lua to source, with what it includes, and only once.
add() {
  local name line
  [[ -f lua/$1.lua ]] || {
    echo "$script needs lua/$1.lua, which does not exist" >&2
    exit 1
  }
  [[ -z ${joined[$1]:-} ]] || return 0
  joined[$1]=1
  while IFS= read -r line; do
    source+=$line$'\n'
    if [[ $line == '-- include: '* ]]; then
      for name in $(includes_of <<<"$line"); do add "$name"; done
    fi
  done <"lua/$1.lua"
  checked["lua/$1.lua"]=1
}

check() { luacheck --no-color --formatter plain "$@"; }

declare -A joined checked
included=" $(includes_of lua/*.lua | xargs) "
status=0
for script in lua/*.lua; do
  name=$(basename "$script" .lua)
  [[ $included != *" $name "* ]] || continue
  joined=() source=
  add "$name"
  # Not every script uses all of a prelude, so unused locals are looked for in its own file.
  check --ignore 211 --filename "$script with its includes" - <<<"$source" || status=1
  check "$script" --only 211 || status=1
done

for file in lua/*.lua; do
  if [[ -z ${checked[$file]:-} ]]; then
    echo "$file is part of no script: its includes form a cycle" >&2
    status=1
  fi
done
exit "$status"
