"""A regular package, since any installed one of this name would win over a bare folder."""
