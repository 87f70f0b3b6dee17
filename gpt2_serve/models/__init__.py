"""Turns a model's source into a `ModelSpec`, and that into a config and weights. It knows no engine.

spec          what the settings mean: the model, its base, its tokenizer, and their commits
saved_model   which of a source's files hold the weights
checkpoint    reads those with one of `formats`, where a new format goes
state_dict    finds the weights among all that a trainer saved
weight_files  reads tensors from each kind of file, with `pickles` for PyTorch's
model_files   fetches files, from a folder or through `hub`
"""
