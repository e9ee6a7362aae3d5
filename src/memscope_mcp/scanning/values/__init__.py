"""Value scans: which addresses hold a number, and which of those go on to behave like it."""
