"""Throughput, beside transformers where torch is installed."""
