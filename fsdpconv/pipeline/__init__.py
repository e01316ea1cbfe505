"""The steps from a checkpoint to the tensors that the user asked for. `steps.py` lists them."""
