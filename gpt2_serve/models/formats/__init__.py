"""One reader for each format of checkpoint. Each gives the weights under transformers' names and layout."""
