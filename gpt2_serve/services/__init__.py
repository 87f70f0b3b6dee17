"""The tokenizer, generator, cache, embedder and pipeline, with no Ray in them.

`deployments` wraps each in a Serve deployment, and `local.py` joins them in one process. A service that
batches has a `run_batch` method, and takes a `batcher`: a deployment gives its `@serve.batch` method, which
gathers many requests' items for one call of `run_batch`. Without one, each item is a batch of its own.
"""
