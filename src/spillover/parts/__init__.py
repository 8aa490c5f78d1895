"""The parts that fill an attack's slots. They load on first use, so listing methods needs no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
