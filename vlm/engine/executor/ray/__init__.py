"""Ranks on a Ray cluster. Ray only places and starts them; they then speak the engine's protocol over TCP."""
