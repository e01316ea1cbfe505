"""Dtypes and lazy tensors. numpy is imported only by the operations that need it."""
