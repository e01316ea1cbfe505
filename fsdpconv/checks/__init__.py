"""What `check` and `diff` report."""
