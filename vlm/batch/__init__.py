"""Resumable jobs over files, folders and tables."""
