"""Generative image models with exact log-probabilities, in JAX."""

import lazy_loader

__version__ = "0.1.0.dev0"

# The names in `__init__.pyi` are imported on first use, so `hipjax --help` need not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("plot")  # It needs an extra, which `import *` must not.
