"""Runs a model whose weights stay on disk. All but `report.py` import torch."""
