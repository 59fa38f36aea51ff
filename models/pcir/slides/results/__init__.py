"""What is kept of a scored slide: its record, regions and pictures, and the worklist."""
