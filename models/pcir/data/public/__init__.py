"""Readers for public data sets in their published layouts."""
