"""The sparse Cholesky factor: its ordering, and its numeric loops."""
