"""The files that each library expects. A layout plans them, and writes nothing."""
