module github.com/rediscaps/rediscaps/contrib/capsbolt

go 1.26.0

require (
	github.com/rediscaps/rediscaps v0.0.0-20261231113558-8cb6e8a630f2
	github.com/stretchr/testify v1.12.1
	go.etcd.io/bbolt v1.5.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/redis/go-redis/v9 v9.24.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

// Users ignore this, and get the version above: see .ci/install/pin.sh.
replace github.com/rediscaps/rediscaps => ../..
