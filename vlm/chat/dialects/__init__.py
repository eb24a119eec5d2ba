"""The ways in which tools are shown to a model, and its calls are read back."""
