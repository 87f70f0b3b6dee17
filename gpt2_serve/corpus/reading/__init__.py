"""Reads the files of a run as rows, whatever their format."""
