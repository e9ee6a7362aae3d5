"""A thread in the target that resumes its other threads if the server dies while they are suspended."""

import struct
import time
from ctypes import byref, c_uint32, c_void_p

from memscope_mcp.backends.windows.handle import ProcessHandle
from memscope_mcp.target import Libraries
from memscope_mcp.x64.assembler import assemble

MAX_THREADS = 0x3000
BLOCK_SIZE = 0x10000
_LAYOUT = {"handles": 0x1000, "ready": 0x1010, "suspended": 0x2000}
_SYNCHRONIZE = 0x100000
_NEEDED = ("WaitForMultipleObjects", "OpenThread", "ResumeThread", "CloseHandle")

_SOURCE = f"""
    push rbx
    push rsi
    push rdi
    sub rsp, 32
    mov byte [ready], 1
    mov ecx, 2                  ; the server's process, and the event with which it says farewell
    lea rdx, [handles]
    xor r8d, r8d
    mov r9d, -1
    call [waitformultipleobjects]
    lea rbx, [suspended]
    mov esi, {MAX_THREADS}
next:
    mov r8d, [rbx+4*rsi-4]
    test r8d, r8d
    jz skip
    mov ecx, 2                  ; THREAD_SUSPEND_RESUME
    xor edx, edx
    call [openthread]
    test rax, rax
    jz skip
    mov rdi, rax
    mov rcx, rax
    call [resumethread]
    mov rcx, rdi
    call [closehandle]
skip:
    dec esi
    jnz next
    mov rcx, [handles]
    call [closehandle]
    mov rcx, [handles+8]
    call [closehandle]
    xor eax, eax                ; the process's exit code, should this be its last thread
    add rsp, 32
    pop rdi
    pop rsi
    pop rbx
    ret
    align 8
"""


class Guardian:
    """Raises OSError if it cannot be started."""

    def __init__(self, process: ProcessHandle, block: int, libraries: Libraries) -> None:
        self._process = process
        win32 = self._win32 = process.win32
        functions = "".join(f"{name.lower()}:\ndq {libraries.function(name)}\n" for name in _NEEDED)
        self._places = {name: block + offset for name, offset in _LAYOUT.items()}
        self._farewell = win32.CreateEventW(None, True, False, None)
        self._thread = None
        handles: list[int] = []
        try:
            code = assemble(_SOURCE + functions, block, self._places).code
            if not process.write(block, code.ljust(_LAYOUT["ready"] + 8, b"\0")):
                raise win32.error("WriteProcessMemory")
            win32.FlushInstructionCache(process.value, block, len(code))
            for handle in (win32.GetCurrentProcess(), self._farewell):
                handles.append(self._share(handle))
            process.write(self._places["handles"], struct.pack("<2Q", *handles))
            tid = c_uint32()
            self._thread = win32.CreateRemoteThread(process.value, None, 0, block, None, 0, byref(tid))
            if not self._thread:
                raise win32.error("CreateRemoteThread")
        except OSError:
            for handle in handles:  # its thread would have closed them
                process.close_its_handle(handle)
            self.dismiss()
            raise
        self.tid = tid.value
        # Until it has started it may hold the loader's lock, or wait for it.
        ready, give_up = memoryview(bytearray(1)), time.monotonic() + 2
        while process.read_into(self._places["ready"], ready) and not ready[0] and time.monotonic() < give_up:
            time.sleep(0.001)

    def note(self, index: int, tid: int) -> None:
        """Call before suspending a thread, and with 0 after resuming it."""
        self._process.write(self._places["suspended"] + 4 * index, struct.pack("<I", tid))

    def dismiss(self) -> bool:
        """Whether its thread has ended."""
        self._win32.SetEvent(self._farewell)
        ended = not self._thread or self._win32.WaitForSingleObject(self._thread, 1000) == 0
        for handle in filter(None, (self._farewell, self._thread)):
            self._win32.CloseHandle(handle)
        return ended

    def _share(self, handle: int) -> int:
        theirs, own_process = c_void_p(), self._win32.GetCurrentProcess()
        if not self._win32.DuplicateHandle(own_process, handle, self._process.value, byref(theirs), _SYNCHRONIZE, 0, 0):
            raise self._win32.error("DuplicateHandle")
        return theirs.value or 0
