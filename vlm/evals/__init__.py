"""MMMU and MMMU-Pro: data, prompts, answer parsing and the report."""
