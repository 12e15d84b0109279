"""Conversations that reuse their cache."""
