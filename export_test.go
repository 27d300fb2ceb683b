package rediscaps

var ValidateLimit = Limit.validate
