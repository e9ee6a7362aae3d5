"""Keeps a file to the user. A new one has the permissions of its folder, which may be anyone's."""

from contextlib import ExitStack
from ctypes import byref, c_uint32, c_void_p, c_wchar_p, create_string_buffer

from memscope_mcp.backends.windows.api import ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, Win32

_TOKEN_QUERY, _TOKEN_USER, _PROTECTED_DACL = 0x8, 1, 0x80000004


def keep_private(win32: Win32, path: str) -> None:
    """Raises OSError if that fails, as it can on a share. A file system without permissions leaves nothing to do."""
    token, user, sid, descriptor = c_void_p(), create_string_buffer(256), c_wchar_p(), c_void_p()
    with ExitStack() as stack:
        if not win32.OpenProcessToken(win32.GetCurrentProcess(), _TOKEN_QUERY, byref(token)):
            raise win32.error("OpenProcessToken")
        stack.callback(win32.CloseHandle, token)
        if not win32.GetTokenInformation(token, _TOKEN_USER, user, len(user), byref(c_uint32())):
            raise win32.error("GetTokenInformation")
        if not win32.ConvertSidToStringSidW(c_void_p.from_buffer(user), byref(sid)):
            raise win32.error("ConvertSidToStringSidW")
        stack.callback(win32.LocalFree, sid)
        rules = f"D:P(A;;FA;;;{sid.value})"
        if not win32.ConvertStringSecurityDescriptorToSecurityDescriptorW(rules, 1, byref(descriptor), None):
            raise win32.error("ConvertStringSecurityDescriptorToSecurityDescriptorW")
        stack.callback(win32.LocalFree, descriptor)
        if not win32.SetFileSecurityW(path, _PROTECTED_DACL, descriptor):
            error = win32.error("SetFileSecurityW")
            if error.code not in (ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED):
                raise error
