"""Requests to an OpenAI-compatible server, with retries."""
