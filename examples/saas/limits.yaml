# The service follows this file while it runs. max is what the free plan gets.
saas: &saas {namespace: saas}

limits:
  - {<<: *saas, name: projects, max: 3, plans: {pro: 100, enterprise: unlimited}}
  - {<<: *saas, name: keys_per_user, max: 2, plans: {pro: 10, enterprise: unlimited}, variables: [user]}
  - {<<: *saas, name: files, max: 10, plans: {pro: 1000, enterprise: unlimited}}
  - {<<: *saas, name: storage_bytes, max: 2MiB, plans: {pro: 1GiB, enterprise: unlimited}}
  - {<<: *saas, name: exports, max: 5, plans: {pro: 500, enterprise: unlimited}, period: month}

  # An upload is held in memory, so no plan is unlimited.
  - {<<: *saas, name: upload_bytes, max: 1MiB, plans: {pro: 16MiB, enterprise: 64MiB}}
