"""Writes the rows of a run, in such a way that a run which is cut short can go on."""
