"""Moved to gpt2_serve.engine.sizing."""

from gpt2_serve.engine.sizing import SharedDevice as SharedDevice
