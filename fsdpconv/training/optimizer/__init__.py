"""Adam's state: where it lies, what it holds, and whose moments those are."""
