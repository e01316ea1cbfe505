"""Generates fsdpconv/fit/architectures.jsonl. See __main__.py."""
