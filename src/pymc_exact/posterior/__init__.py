"""Labelled results: summaries, draws, prediction, LOO, updating and storage."""
