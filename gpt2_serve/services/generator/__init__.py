"""The generator service: the thread that steps the engine, and the text and scores that it delivers."""
