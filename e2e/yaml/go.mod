module github.com/rediscaps/rediscaps/e2e/yaml

go 1.26.0

replace github.com/rediscaps/rediscaps => ../../

require (
	github.com/goccy/go-yaml v1.19.2
	github.com/rediscaps/rediscaps v0.0.0
	github.com/stretchr/testify v1.12.1
	go.yaml.in/yaml/v3 v3.0.6
	sigs.k8s.io/yaml v1.6.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/redis/go-redis/v9 v9.24.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	go.yaml.in/yaml/v2 v2.4.2 // indirect
	golang.org/x/sys v0.50.0 // indirect
)
