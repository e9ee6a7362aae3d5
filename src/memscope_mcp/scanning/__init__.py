"""Pattern scans. Only `matcher` brings in Hyperscan and NumPy, so it is imported late."""
