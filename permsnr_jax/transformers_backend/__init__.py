"""The transformers back end. Its worker, and the benchmark, alone import torch."""
