"""Messages become prompts, and tokens become text and tool calls."""
