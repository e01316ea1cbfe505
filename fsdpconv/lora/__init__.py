"""LoRA as PEFT stores it. `apply.py` merges or extracts an adapter, and `validate.py` checks it."""
