"""Times each feature through each interface, beside what a user would otherwise run. See `__main__.py`."""
