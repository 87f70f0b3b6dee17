"""The inference engine, from token ids to token ids: the model, its kernels and the scheduler.

In this package a *layer* is a transformer layer, a *block* is a page of the KV cache, and a *row* is one
token's row of a matrix. Only the limit `max_rows` and its counter `most_rows` count sequences, as the
setting `max_running_rows` does.
"""
