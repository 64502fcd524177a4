"""Where pickles of repaired modules, as the first release wrote them, look for these names."""

from halfstep.torch._compat import Float32Forward
from halfstep.torch._compat import do_nothing as _do_nothing

__all__ = ["Float32Forward", "_do_nothing"]
