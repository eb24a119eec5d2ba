"""Thinking models: their markers, the options that switch their thinking, and the split of their replies."""
