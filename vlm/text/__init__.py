"""The language model: one decoder for every family."""
