"""Record reinforcement-learning runs: video, transitions and metrics.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so
``import recordkit`` loads neither torch nor av.
"""

import lazy_loader

__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# It needs Stable-Baselines3, which `import *` and `help()` must do without.
__all__.remove("sb3")
__dir__ = __all__.copy
