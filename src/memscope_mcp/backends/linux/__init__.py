"""Live processes on Linux, through `process_vm_readv`, `/proc` and `ptrace`."""
