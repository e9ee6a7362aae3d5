import pytest

from memscope_mcp.errors import MemscopeError


def error_of(action, *arguments, **keywords):
    with pytest.raises(MemscopeError) as caught:
        action(*arguments, **keywords)
    return caught.value
