"""Where a slide has tissue, and the tiles over it at a model's resolution."""
