-- .ci/lint-lua.sh checks each script joined to its preludes, as Redis gets it.
std = 'lua51'
read_globals = { 'redis', 'cjson', 'KEYS', 'ARGV' }
max_line_length = 120
