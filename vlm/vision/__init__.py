"""Vision towers and their projectors, which turn tiles into rows of the decoder's input."""
