"""Moved to gpt2_serve.services.generator.stream."""

from gpt2_serve.services.generator.stream import FlushClock as FlushClock
