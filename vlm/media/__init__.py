"""Images, from a URL or a file to resized tiles."""
