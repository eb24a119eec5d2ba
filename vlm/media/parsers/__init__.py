"""Native parsers of strangers' files. Only `process` may be imported by a server; the rest run in its children."""
