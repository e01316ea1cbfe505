"""Safetensors files: whole tensors, or each rank's shards."""
