"""Which class a set of tensors belongs to, and what does not match. `matcher.py` is the way in."""
