"""From text to tokens: chat templates, spans, and the alignment of two prompts."""
