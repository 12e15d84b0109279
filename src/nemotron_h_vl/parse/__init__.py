"""Nemotron 3.5 Parse: config, model and processor."""
