"""The Ray Serve graph: thin deployments that wrap `gpt2_serve.services`. `app.build` binds them."""
