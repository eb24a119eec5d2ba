"""`vlm verify`: the same prompts through this engine and through transformers, compared stage by stage."""
