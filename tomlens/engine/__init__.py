"""The only code that knows TransformerLens: models, tokens, edits and the runners."""
