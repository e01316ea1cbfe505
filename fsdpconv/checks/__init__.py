"""Findings about values, and comparison."""
