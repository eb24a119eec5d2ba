"""What a layout of ranks can hold: the table in the start-up log, and `vlm plan`."""
