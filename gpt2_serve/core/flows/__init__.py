"""What a request goes through, whatever its dialect: validation, the cache, the generator."""
