"""Proofs of which elements of a model interact, and what follows from them."""
