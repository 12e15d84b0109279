"""Finding, registering, loading and exporting checkpoints. Progress is logged at the INFO level."""
