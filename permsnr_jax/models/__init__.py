"""Architectures, the decoder, weights and chat formatting."""

import logging

# transformers announces on import that torch is missing. We never need it.
logging.getLogger("transformers").addFilter(
    lambda record: "PyTorch was not found" not in record.getMessage()
)
