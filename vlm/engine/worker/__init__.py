"""One rank: it loads its shard of the model, runs each step's plan on it, and samples."""
