"""The kinds of damage that training and saving do to weights, and how each is detected."""
