"""Reads rows from files, runs them in bulk, and writes their results."""
