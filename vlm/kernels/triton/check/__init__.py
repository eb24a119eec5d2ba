"""The kernels' check of themselves at start-up, and what runs in place of one that fails."""
