"""Which files below SRC are the checkpoint. Nothing here knows one format from another."""
