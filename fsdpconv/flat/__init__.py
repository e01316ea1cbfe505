"""Layouts, and cutting flat parameters into named ones."""
