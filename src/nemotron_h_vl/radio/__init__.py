"""The C-RADIO vision encoder."""
