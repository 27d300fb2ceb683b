http:
  routers:
    shop: {rule: "PathPrefix(`/`)", middlewares: [login, token, limit, untoken], service: shop}
  middlewares:
    login: {basicAuth: {usersFile: users.htpasswd, headerField: X-Tenant}}
    token: {headers: {customRequestHeaders: {X-Rediscaps-Token: "TOKEN"}}}
    limit: {forwardAuth: {address: "http://127.0.0.1:8080/v1/auth/shop", authRequestHeaders: [X-Tenant, X-Rediscaps-Token]}}
    untoken: {headers: {customRequestHeaders: {X-Rediscaps-Token: ""}}}
  services:
    shop: {loadBalancer: {servers: [{url: "http://127.0.0.1:3000"}]}}
