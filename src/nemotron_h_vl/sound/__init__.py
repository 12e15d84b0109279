"""The Parakeet sound encoder, and the log-mel features that it reads."""
