"""Nemotron Nano 2 VL: config, model and processor."""
