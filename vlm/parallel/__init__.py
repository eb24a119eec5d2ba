"""How ranks divide a model: partitions, collectives, and the sharded layers that tower and decoder share."""
