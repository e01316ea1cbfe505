"""Shard plans, file formats, staging and commit."""
