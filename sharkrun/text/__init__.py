"""Text to tokens and back: tokenizer, chat templates, streaming, grammars and tool calls."""
