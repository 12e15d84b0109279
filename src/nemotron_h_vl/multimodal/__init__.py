"""What Nano and Omni share: encoders that fill the placeholders in a prompt of the hybrid language model."""
