"""`vlm eval table`: a user's own table of files, questions and answers."""
