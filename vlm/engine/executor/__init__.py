"""Where ranks run, and how commands reach them: in this process, in child processes, or on Ray."""
