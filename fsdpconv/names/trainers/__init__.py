"""One module for each trainer: its signs, its names and its stored settings. `registry.py` lists them."""
