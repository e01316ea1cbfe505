"""What formats share whose checkpoints are series of numbered files."""
