"""scripts/check-gpu: tests and times the GPU path. It must run without the server's libraries."""
