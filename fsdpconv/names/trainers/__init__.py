"""One table of rules for each trainer that has names of its own."""
