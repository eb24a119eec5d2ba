"""The GPU back end. Importing its modules imports Triton, so nothing else does so unless it is chosen."""
