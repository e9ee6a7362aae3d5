import platform

import pytest

needs_x64 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x64 code in the target")
