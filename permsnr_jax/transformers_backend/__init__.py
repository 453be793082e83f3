"""The transformers back end. Only its worker process and the benchmark import torch."""
