"""Typed requests, the flows that answer them, and the runtime that runs those in one process."""
