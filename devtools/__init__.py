"""What `dev.py` runs. Only the standard library is there to begin with."""
