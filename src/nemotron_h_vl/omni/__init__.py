"""Nemotron 3 Nano Omni and Nemotron 3.5 Super VL."""
