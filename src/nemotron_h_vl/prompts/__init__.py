"""Chat messages, control tokens and the options of a processor."""
