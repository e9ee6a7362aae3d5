"""Keeping a file to the user, over a fake of Win32. Wine grants what a share or a file system may refuse."""

from contextlib import nullcontext

import pytest

from memscope_mcp.backends.windows import api
from memscope_mcp.backends.windows.permissions import keep_private


class RefusingWin32:
    def __init__(self, code):
        self.code = code

    def error(self, function):
        return api.Win32Error(function, self.code, "fake")

    def __getattr__(self, name):
        return lambda *_: name != "SetFileSecurityW"


@pytest.mark.parametrize(
    ("code", "is_an_error"),
    [(api.ERROR_ACCESS_DENIED, True), (api.ERROR_NOT_SUPPORTED, False), (api.ERROR_INVALID_FUNCTION, False)],
)
def test_a_refusal_is_an_error_unless_the_file_system_has_no_permissions(code, is_an_error):
    with pytest.raises(OSError, match="SetFileSecurityW") if is_an_error else nullcontext():
        keep_private(RefusingWin32(code), "game.dmp")
