"""Images: decoding, resizing and tiling, and the towers that encode them."""
