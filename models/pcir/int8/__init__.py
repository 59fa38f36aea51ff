"""Quantising a bundle for the CPU, without torch."""
