"""Pixels: decoding images, measuring stain and tissue, and drawing heat maps."""
