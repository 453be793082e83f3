"""Comparing results from the engine with a plain float32 computation on CPU."""
