"""Lossless and near-lossless compression by a HIP model. It runs on the host, in exact arithmetic.

>>> import numpy as np
>>> image = np.arange(35, dtype=np.uint16).reshape(5, 7) * 1000
>>> bool((decompress(compress(image)) == image).all())
True
"""

from hipjax.codec.stream import FORMAT_VERSION, compress, decompress

__all__ = ["FORMAT_VERSION", "compress", "decompress"]
