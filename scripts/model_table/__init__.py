"""Generates fsdpconv/matching/architectures.jsonl. See __main__.py."""
