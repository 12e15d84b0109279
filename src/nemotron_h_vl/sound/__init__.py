"""Sound: reading files and arrays, log-mel features, and the Parakeet encoder."""
