"""Structured output: schemas, regexes and grammars as llguidance rules."""
