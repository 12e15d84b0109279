"""All that leans on transformers' internals, or on differences between its releases."""
