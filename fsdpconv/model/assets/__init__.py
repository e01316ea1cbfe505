"""The files that go beside the weights, such as the tokenizer's, and where each comes from."""
