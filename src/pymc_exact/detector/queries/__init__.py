"""FactorGraph a model again for a later question: new rows, new labels, held-out data."""
