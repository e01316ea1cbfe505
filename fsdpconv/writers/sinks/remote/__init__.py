"""A folder or file behind an fsspec URL, written with no local copy."""
