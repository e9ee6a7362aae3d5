"""x64 machine code: assembling, decoding and moving it. Nothing here touches a process."""
