"""Batch jobs over REST: taken in, queued in the store, and run behind live traffic."""
