limits:
  - {namespace: shop, name: requests, max: 60, window: 1m, plans: {pro: 600}}
  - {namespace: shop, name: orders, max: 1000, period: month, plans: {pro: 50000}}

  - {namespace: ai, name: streams, max: 3, concurrent: true}
  - {namespace: ai, name: monthly, max: 100000, period: month, unit: tokens, plans: {pro: 5000000}}
