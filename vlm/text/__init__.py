"""The language model: the parts that families build their layers from, and the decoder that runs them."""
