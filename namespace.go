package rediscaps

import "unicode/utf8"

// Namespace is what a group of limits or caches applies to: a service, an
// environment, a host name. Stores in different namespaces share nothing in
// Redis. It is any valid UTF-8 text of 1 to [MaxNameLength] bytes.
type Namespace string

const (
	// MaxNameLength is the longest namespace, limit name, store name or
	// attribute name, in bytes.
	MaxNameLength = 256

	// MaxIDLength is the longest tenant, entity id or variable's value, in
	// bytes. Within it any bytes are allowed, valid UTF-8 or not.
	MaxIDLength = 1024
)

// checkName checks a name that the program chose.
func checkName(field, name string) error {
	switch {
	case name == "":
		return configErrorf("%s is empty", field)
	case len(name) > MaxNameLength:
		return configErrorf("%s is %d bytes long, and the most is %d", field, len(name), MaxNameLength)
	case !utf8.ValidString(name):
		return configErrorf("%s %q is not valid UTF-8", field, name)
	}
	return nil
}

// checkID checks a tenant or an entity id, which a client may have sent.
func checkID(what, id string) error {
	if id == "" {
		return invalidErrorf("the %s is empty", what)
	}
	return checkLength(what, id)
}

func checkLength(what, value string) error {
	if len(value) > MaxIDLength {
		return invalidErrorf("the %s is %d bytes long, and the most is %d", what, len(value), MaxIDLength)
	}
	return nil
}
