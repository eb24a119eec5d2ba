"""Which sequences run in each step, and the KV blocks and image encodings that they hold."""
