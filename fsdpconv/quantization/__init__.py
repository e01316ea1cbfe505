"""Quantized weights as lazy tensors: one module for each scheme, and what they share."""
