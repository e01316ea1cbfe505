"""DeepSpeed's checkpoints: ZeRO stages 1 to 3, and universal ones."""
