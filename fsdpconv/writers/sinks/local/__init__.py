"""A folder or file on a mounted file system."""
