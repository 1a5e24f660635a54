"""Find where a language model represents beliefs, and change them."""

from importlib.metadata import version

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, because torch and
# TransformerLens take seconds to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("tomlens")
