"""The `nemotron-h-vl` command."""
