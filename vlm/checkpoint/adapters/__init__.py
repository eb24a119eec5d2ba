"""A PEFT adapter, merged into its base model's weights as they load. Only `merge` imports torch."""
