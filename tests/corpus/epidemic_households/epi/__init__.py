from .model import Town
from .params import Params

__all__ = ["Params", "Town"]
