"""Finding, registering and exporting checkpoints."""
