"""Evaluations: MMMU and MMMU-Pro, a user's own questions in `table`, and the runs and statistics that they share."""
