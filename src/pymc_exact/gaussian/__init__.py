"""Arrays only: weighted rows, their compression, and factors of their precision."""
