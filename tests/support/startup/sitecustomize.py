"""Python runs this as each process of the tests starts.

By default, collecting garbage takes a third of the time that importing TorchRL does.
"""

import gc

gc.set_threshold(100_000)
