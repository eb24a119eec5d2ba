"""From prompts to tokens: scheduling, caches, sampling, and the ranks that run the model."""
