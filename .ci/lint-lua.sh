#!/usr/bin/env bash
# Runs luacheck on each script in lua/ as Redis gets it: after the files that its
# "-- include: a, b" lines name, which internal/script joins in the same way.
set -euo pipefail
cd "$(dirname "$0")/.."

includes_of() { sed -n 's/^-- include: //p' "$@" | tr ',' ' '; }

# add NAME appends lua/NAME.lua to files, after what it includes, and only once.
add() {
  local name
  [[ -f lua/$1.lua ]] || {
    echo "$script needs lua/$1.lua, which does not exist" >&2
    exit 1
  }
  [[ -z ${joined[$1]:-} ]] || return 0
  joined[$1]=1
  for name in $(includes_of "lua/$1.lua"); do add "$name"; done
  files+=("lua/$1.lua")
  checked["lua/$1.lua"]=1
}

check() { luacheck --no-color --formatter plain "$@"; }

declare -A joined checked
included=" $(includes_of lua/*.lua | xargs) "
status=0
for script in lua/*.lua; do
  name=$(basename "$script" .lua)
  [[ $included != *" $name "* ]] || continue
  joined=() files=()
  add "$name"
  # Not every script uses all of a prelude, so unused locals are looked for in its own file.
  cat "${files[@]}" | check --ignore 211 --filename "${files[*]}" - || status=1
  check "$script" --only 211 || status=1
done

for file in lua/*.lua; do
  if [[ -z ${checked[$file]:-} ]]; then
    echo "$file is part of no script: its includes form a cycle" >&2
    status=1
  fi
done
exit "$status"
