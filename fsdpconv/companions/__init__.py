"""The files besides the weights that make a folder run, and where each comes from."""
