"""What every decoder needs: the batch layout, the cache, attention and the head."""
