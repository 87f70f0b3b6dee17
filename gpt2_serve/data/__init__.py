"""`Generate`, `Score` and `Embed`: callable classes for Ray Data's `map_batches`, with a model in each actor.

    dataset.map_batches(Score, fn_constructor_kwargs={"model": "distilbert/distilgpt2"}, num_cpus=4)

The names in `__all__` are public. Importing them does not import Ray.
"""

from gpt2_serve.data.stages import Embed, Generate, Score

__all__ = ["Embed", "Generate", "Score"]
