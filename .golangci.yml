version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
    - depguard
    - errorlint
    - forcetypeassert
    - gocritic
    - gosec
    - intrange
    - misspell
    - modernize
    - nilerr
    - nolintlint
    - revive
    - rowserrcheck
    - unconvert
    - unparam
    - usestdlibvars
  disable:
    - govet # .ci/run runs go vet itself.
  settings:
    staticcheck:
      # The usual set, less the last five: they analyse every dependency's code, which more than doubles the time.
      checks: [all, -ST1000, -ST1003, -ST1016, -ST1020, -ST1021, -ST1022, -SA4017, -SA4018, -SA4023, -SA5012, -S1011]
    depguard:
      # Who may import what. Calls run one way, from the root down to a store.
      rules:
        quota:
          files: ["**/internal/quota/*.go", "!$test"]
          list-mode: lax
          deny: &ours
            - pkg: github.com/rediscaps/rediscaps
              desc: .golangci.yml lists the packages of ours that this one may import
          allow:
            - github.com/rediscaps/rediscaps/internal/store
            - github.com/rediscaps/rediscaps/internal/flight
            - github.com/rediscaps/rediscaps/internal/pending
            - github.com/rediscaps/rediscaps/internal/prefetch
            - github.com/rediscaps/rediscaps/internal/credit
            - github.com/rediscaps/rediscaps/internal/keys
        prefetch:
          files: ["**/internal/prefetch/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/store
            - github.com/rediscaps/rediscaps/internal/flight
        redisstore:
          files: ["**/internal/redisstore/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/store
            - github.com/rediscaps/rediscaps/internal/link
            - github.com/rediscaps/rediscaps/internal/keys
            - github.com/rediscaps/rediscaps/internal/script
            - github.com/rediscaps/rediscaps/internal/flight
        memstore:
          files: ["**/internal/memstore/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/store
            - github.com/rediscaps/rediscaps/internal/keys
        cache:
          files: ["**/internal/cache/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/link
            - github.com/rediscaps/rediscaps/internal/flight
            - github.com/rediscaps/rediscaps/internal/keys
            - github.com/rediscaps/rediscaps/internal/pending
            - github.com/rediscaps/rediscaps/internal/script
        purge:
          files: ["**/internal/purge/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/link
            - github.com/rediscaps/rediscaps/internal/keys
            - github.com/rediscaps/rediscaps/internal/script
        redisproc:
          files: ["**/internal/redisproc/*.go", "**/internal/redisproc/*/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/redisproc
        link:
          files: ["**/internal/link/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/flight
        pending:
          files: ["**/internal/pending/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/flight
        store:
          files: ["**/internal/store/*.go", "**/internal/storetest/*.go", "**/internal/credit/*.go", "!$test"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps/internal/keys
            - github.com/rediscaps/rediscaps/internal/store
        rig:
          files: ["**/internal/rig/*.go"]
          list-mode: lax
          deny: *ours
          allow:
            - github.com/rediscaps/rediscaps$
            - github.com/rediscaps/rediscaps/capstest
            - github.com/rediscaps/rediscaps/internal/link
            - github.com/rediscaps/rediscaps/internal/redisproc
            - github.com/rediscaps/rediscaps/internal/script
        rig-is-for-tests:
          files: ["$all", "!$test"]
          list-mode: lax
          deny:
            - pkg: github.com/rediscaps/rediscaps/internal/rig
              desc: only tests may import the rig
        leaves:
          files:
            - "**/internal/flight/*.go"
            - "**/internal/keys/*.go"
            - "**/internal/script/*.go"
            - "**/internal/codec/*.go"
            - "**/internal/strictjson/*.go"
            - "**/internal/yamljson/*.go"
            - "**/internal/httpwatch/*.go"
            - "!$test"
          list-mode: lax
          deny: *ours
        no-transport:
          files:
            - "**/internal/quota/*.go"
            - "**/internal/prefetch/*.go"
            - "**/internal/store/*.go"
            - "**/internal/memstore/*.go"
            - "**/internal/flight/*.go"
            - "**/internal/pending/*.go"
            - "!$test"
          list-mode: lax
          deny:
            - pkg: github.com/redis/go-redis
              desc: this package works on any store
            - pkg: net/http
              desc: HTTP belongs in the root package
    modernize:
      disable: [stringsbuilder] # slower for the one or two parts of a key
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,testing.TB" }]
        - name: indent-error-flow
        - name: var-naming
  exclusions:
    rules:
      # Tests, fault runs and benchmarks start processes and use seeded randomness by design.
      - path: (_test\.go|^e2e/|^internal/(redisproc|rig|storetest)/)
        linters: [gosec]
      # The rig's helpers have a comment only where the name does not say it all.
      - path: ^internal/rig/
        text: ^exported
      # The docs quote the recipes. One joins placeholders into SQL, one reads the operator's file.
      - path: ^examples/saas/recipes/
        text: ^(G202|G304)|always receives
      # A deferred Cancel is the idiom, as a deferred Rollback is; examples end with log.Fatal.
      - linters: [errcheck]
        source: ^\s*defer .*\.Cancel\(
      - linters: [errcheck]
        path: _test\.go
        text: "[Mm]ustRefuse"
      - linters: [gocritic]
        path: example.*_test\.go
        text: exitAfterDefer

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
