"""The config, the base model, and the folders around a checkpoint."""
