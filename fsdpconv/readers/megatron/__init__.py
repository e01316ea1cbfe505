"""Megatron's `torch` format, with a file for each rank. Its other formats are DCP folders."""
