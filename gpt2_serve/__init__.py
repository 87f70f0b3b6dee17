"""A server for GPT-2 models. The Python modules are internal: docs/api.md lists the public surface."""

__version__ = "0.2.0"
