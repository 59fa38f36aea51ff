"""Batch jobs of patches or slides: queued in the state store, and run behind live traffic."""
