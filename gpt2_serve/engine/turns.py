"""Moved to gpt2_serve.services.generator.engine_thread."""

from gpt2_serve.services.generator.engine_thread import LARGE_COST as LARGE_COST
from gpt2_serve.services.generator.engine_thread import QUEUED_COST as QUEUED_COST
from gpt2_serve.services.generator.engine_thread import Turns as Turns
