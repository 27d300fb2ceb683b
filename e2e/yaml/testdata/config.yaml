limits:
  - namespace: shop
    name: projects
    max: 1000
  - namespace: shop
    name: sièges
    max: unlimited
    global: true
    shadow: true
  - namespace: shop
    name: gpu-creates
    max: 60
    window: 1h30m
    sliding: true
    variables: [user]
    conditions:
      - {attr: user, op: has}
      - {attr: kind, op: equals, value: gpu}
      - {attr: role, op: not_equals, value: ""}
      - attr: zone
        op: one_of
        values: [eu, us]
    fail_open: true
  - namespace: shop
    name: exports
    max: 2
    concurrent: true
  - namespace: shop
    name: monthly
    max: 2500000
    unit: tokens
    period: month
