"""Maps from named lazy tensors to named lazy tensors."""
