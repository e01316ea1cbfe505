"""The four stages of every job: read, resolve, validate and finish. `stages.py` calls them in a row."""
