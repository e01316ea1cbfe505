"""What is known of each model class, and how a set of tensors fits one. `knowledge.py` is the way in."""
