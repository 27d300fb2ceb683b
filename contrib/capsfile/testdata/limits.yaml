# The shop's limits.
limits:
  - namespace: shop
    name: projects
    max: 100
  - namespace: shop
    name: calls
    max: 6000
    window: 1m
    sliding: true
    variables: [user]
    conditions:
      - attr: zone
        op: one_of
        values:
          - eu
          - "são paulo"
      - attr: role
        op: not_equals
        value: admin
  - namespace: ai
    name: monthly
    max: 1000000
    period: month
    unit: tokens
