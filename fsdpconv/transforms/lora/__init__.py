"""LoRA as PEFT stores it: recognising it, merging it, and writing it as an adapter."""
