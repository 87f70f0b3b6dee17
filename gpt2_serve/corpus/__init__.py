"""Reads rows from files, runs them in bulk, and writes their results.

A run goes straight down: reading/ makes passages of the files, run.py gives them to a task of tasks.py
through runner.py, and writing/ writes the rows of results. Nothing here parses flags or speaks HTTP.
"""
