"""Live processes on Windows, through Win32."""
