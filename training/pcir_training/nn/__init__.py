"""The networks, memory banks and losses that detectors are built from."""
