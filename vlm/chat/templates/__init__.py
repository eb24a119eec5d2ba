"""A conversation becomes a prompt's text, by a Jinja template or by Mistral's format."""
