"""Text to token ids and back, from transformers' files or from Mistral's."""
