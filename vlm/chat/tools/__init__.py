"""Tool calling: definitions, each model's call syntax, the grammar that enforces it, and its parser."""
