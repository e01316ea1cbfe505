"""Finding a checkpoint, and one reader a format."""
