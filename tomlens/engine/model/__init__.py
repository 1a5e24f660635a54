"""The model itself: loading it, wrapping it, and telling one model from another.

TransformerLens has two model classes, TransformerBridge and HookedTransformer. `ModelView`
(`view.py`) gives the rest of tomlens one interface to both.
"""
