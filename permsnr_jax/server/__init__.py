"""Models behind an OpenAI-compatible address. They give answers, and no hidden states."""
