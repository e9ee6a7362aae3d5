"""Pattern scans. Only `matcher` and `dense` import Hyperscan and NumPy, when the first scan needs them."""
