"""What the output files are (`layouts/`), and where they go (`sinks/`). A plan is all that passes between them."""
