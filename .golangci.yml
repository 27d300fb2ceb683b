version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - containedctx
    - copyloopvar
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
  settings:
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
      - path: (_test\.go|^e2e/|^internal/redisproc/)
        linters: [gosec]
      # A deferred Cancel is the idiom, as a deferred Rollback is; examples end with log.Fatal.
      - linters: [errcheck]
        source: ^\s*defer .*\.Cancel\(
      - linters: [errcheck]
        path: _test\.go
        text: mustRefuse
      - linters: [gocritic]
        path: example.*_test\.go
        text: exitAfterDefer

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
