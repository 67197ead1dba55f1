"""Arrays only: the parts of a model that can be integrated out."""
