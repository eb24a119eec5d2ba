"""A checkpoint's files: finding them, and reading their settings and tensors."""
