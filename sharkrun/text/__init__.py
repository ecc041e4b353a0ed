"""Text to tokens and back: the tokenizer, chat templates, streaming and stop strings."""
