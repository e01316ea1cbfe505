"""The places that planned files go to. A sink knows nothing of what is in them."""
