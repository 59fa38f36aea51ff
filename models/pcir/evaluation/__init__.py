"""Measuring a model on labelled data, and reporting the result."""
