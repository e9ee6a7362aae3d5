"""Native calls, and memory for their arguments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from memscope_mcp.calls.caller import DEFAULT_TIMEOUT_MS
from memscope_mcp.calls.sequence import MAX_ARGUMENTS, MAX_CALLS, Argument, Call, Result
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.call_arguments import terminated, typed, untyped
from memscope_mcp.functions.checks import within
from memscope_mcp.functions.parts import Functions, Parts
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Flag, Number, Raw, Value, sequence_of, to_address, to_integer
from memscope_mcp.lua.run import Run
from memscope_mcp.lua.state import encode_text
from memscope_mcp.program.reading import read_whole_text
from memscope_mcp.values.native import NativeType, is_floating, native_type, result_type
from memscope_mcp.values.options import Fields
from memscope_mcp.values.types import CSTRING, WSTRING, Text

_WARN_AFTER, _REFUSE_AFTER = 25, 100
_MAX_BLOCK = 1 << 20
_INFERRED = {bytes: "cstring", float: "double", bool: "bool", type(None): "ptr"}
_TWO_CALLS = """local add = "game.exe!add_numbers"
local calls = {{address = add, args = {1, 2}}, {address = add, args = {{result = 1}, 4}}}
"""


class Calls(Functions):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._counted: tuple[Run | None, int] = (None, 0)
        self._unguarded: Run | None = None

    @lua_function(
        "callFunction",
        fails=Fails.ERROR_TABLE,
        example='callFunction("game.exe!add_numbers", {args = {40, 2}, ret = "int32"}) --> 42',
    )
    def typed_call(self, address: Address, options: Raw = None) -> Any:
        """Calls a function on a new thread. options: args; types, one for each argument, such as "int32", "ptr",
        "float", "double", "cstring" or "wstring" (without them a Lua float is a double and a string a cstring); ret
        ("int64"; "void" gives true); timeout_ms (5000). Wrong arguments can crash the target."""
        if options and (not isinstance(options, dict) or 1 in options):
            detail = 'The function\'s arguments go in options.args, as in callFunction(address, {args = {40, "text"}}).'
            raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="options")
        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ("args", "types", "ret", "timeout_ms"))
        values, names = (sequence_of(fields.get(key), MAX_ARGUMENTS, f"options.{key}") for key in ("args", "types"))
        if fields.get("types") is None:
            names = [_INFERRED.get(type(value), "int64") for value in values]
            if any(type(value) is float and value.is_integer() for value in values):
                self.engine.run.note(
                    "callFunction passed a whole float, such as 8/2, as a double. Give types to be sure."
                )
        elif len(names) < len(values) or any(_text(name) not in ("ptr", "pointer") for name in names[len(values) :]):
            raise fields.refusal("types", f"has {len(names)} types for {len(values)} arguments")
        kind = result_type(_text(fields.get("ret")))
        if fields.get("types") is None and kind and is_floating(kind) and set(names) == {"int64"}:
            self.engine.run.note(
                "callFunction passed the arguments as integers. If the function takes floats, this result is wrong: "
                'give types, such as {"double"}.'
            )
        arguments = []
        for index, name in enumerate(names):
            with _naming(f"argument {index + 1}"):
                value = values[index] if index < len(values) else None
                arguments.append(typed(value, native_type(_text(name)), self.engine.interpreter))
        timeout_ms = fields.integer("timeout_ms", DEFAULT_TIMEOUT_MS, 1, 1 << 31)
        return self._value(self._run([Call(address, arguments)], timeout_ms)[0], kind)

    @lua_function("executeCode", "call", fails=Fails.NIL, example='executeCode("game.exe!add_numbers", 40, 2) --> 42')
    def execute(self, address: Value, *arguments: Raw) -> int:
        """Calls a function on a new thread, waits 5 s, and gives all 64 bits of its integer result. A string that
        reads as a number passes as that number, and any other as a pointer to a copy. One table is the argument list.
        A run may make 100 such calls."""
        with self._reported("executeCode"):
            return self._single(address, arguments, DEFAULT_TIMEOUT_MS)

    @lua_function("executeCodeEx", fails=Fails.NIL, example='executeCodeEx(0, 100, "game.exe!add_numbers", 1, 2) --> 3')
    def execute_with_timeout(self, flags: Value, timeout_ms: Number | None, address: Value, *arguments: Raw) -> int:
        """The same with a timeout of your own. flags must be 0 or nil. A call that times out goes on in the target."""
        with self._reported("executeCodeEx"):
            if flags:
                raise MemscopeError(Code.INVALID_FLAGS, "flags must be 0 or nil")
            return self._single(address, arguments, timeout_ms)

    @lua_function("callSequence", fails=Fails.NIL, example=f"{_TWO_CALLS}callSequence(calls) --> 7")
    def sequence(self, calls: Raw, timeout_ms: Number = DEFAULT_TIMEOUT_MS) -> int:
        """Makes up to 64 calls {address, args} in order on one thread, and gives the last result. The argument
        {result = N} is the result of call N."""
        with self._reported("callSequence"):
            return self._sequence(calls, timeout_ms)[-1]

    @lua_function(
        "callSequenceResults",
        fails=Fails.NIL,
        example=f"{_TWO_CALLS}callSequenceResults(calls).call_results --> {{3, 7}}",
    )
    def sequence_results(self, calls: Raw, timeout_ms: Number = DEFAULT_TIMEOUT_MS) -> dict[str, Any]:
        """The same, giving {result, call_results, calls_executed}."""
        with self._reported("callSequenceResults"):
            results = self._sequence(calls, timeout_ms)
        return {"result": results[-1], "call_results": results, "calls_executed": len(results)}

    @lua_function("allowUnsafeCodeExecution", fails=Fails.NEVER, example="allowUnsafeCodeExecution() --> true")
    def lift_guard(self, on: Flag = True) -> bool:
        """Lifts the limit of 100 calls for this run."""
        self._unguarded = self.engine.run if on else None
        return on

    @lua_function("alloc", "allocateMemory", "allocString", fails=Fails.NIL, example='readString(alloc("hi")) --> "hi"')
    def allocate(self, size_or_text: Value, wide: Flag = False) -> int:
        """The address of up to 1 MiB of zeroed memory in the target, or of a terminated copy of a string (UTF-16 if
        wide). It lasts until it is freed, or until detach."""
        with self._reported("alloc"), self.session.lease() as lease:
            text = terminated(size_or_text, WSTRING if wide else CSTRING) if isinstance(size_or_text, bytes) else None
            address = lease.attachment.allocations.allocate(
                within(len(text) if text else to_integer(size_or_text), 1, _MAX_BLOCK)
            )
            if text:
                lease.attachment.writer.write(address, text, kind=None)
            return address

    @lua_function("freeMemory", "freeString", "free", fails=Fails.FALSE, example="freeMemory(alloc(16)) --> true")
    def free(self, address: Address) -> bool:
        """Frees a block from alloc. If a call has timed out since it was made, that happens after the call."""
        with self.session.lease() as lease:
            lease.attachment.allocations.free(address)
        return True

    def _single(self, address: Any, arguments: Sequence[Any], timeout_ms: float | None) -> int:
        self._count_call()
        if len(arguments) == 1 and isinstance(arguments[0], dict):
            arguments = sequence_of(arguments[0], MAX_ARGUMENTS, "the argument list")
        return self._run([self._call(address, arguments)], timeout_ms)[0].integer

    def _sequence(self, given: Any, timeout_ms: float) -> list[int]:
        calls: list[Call] = []
        for row in sequence_of(given, MAX_CALLS, "calls"):
            with _naming(f"call {len(calls) + 1}"):
                fields = Fields(row, "a call", Code.INVALID_ARGUMENT, ("address", "addr", "args"))
                arguments = sequence_of(fields.get("args"), MAX_ARGUMENTS, "args")
                calls.append(self._call(fields.get("address") or fields.get("addr"), arguments, len(calls)))
        return [result.integer for result in self._run(calls, timeout_ms)]

    def _call(self, address: Any, values: Sequence[Any], calls_before: int | None = None) -> Call:
        self.session.lease()  # being detached is the likelier cause of a name that does not resolve
        try:
            function = to_address(address, self.engine.interpreter)
        except MemscopeError as error:
            raise error.recoded(Code.INVALID_ADDRESS) from None
        arguments: list[Argument] = []
        for value in values:
            with _naming(f"argument {len(arguments) + 1}"):
                arguments.append(untyped(value, calls_before))
        return Call(function, arguments)

    def _run(self, calls: Sequence[Call], timeout_ms: float | None) -> list[Result]:
        if timeout_ms and not timeout_ms > 0:
            raise MemscopeError(Code.INVALID_ARGUMENT, f"A timeout must be above 0, not {timeout_ms:g}.")
        run = self.engine.run
        try:
            with self.session.lease() as lease:
                return self.parts.caller.run(lease.attachment, calls, timeout_ms or DEFAULT_TIMEOUT_MS, run.token)
        finally:
            run.check()

    def _value(self, result: Result, kind: NativeType | None) -> Any:
        if isinstance(kind, Text):
            if not result.integer:
                return None
            with self.session.reading() as program, _naming("The call was made, but its result is no text"):
                data = read_whole_text(program, result.integer, kind)
            return data if kind.unit == 1 else kind.decode(data)
        if not kind:
            return True
        register = result.floating if is_floating(kind) else result.integer.to_bytes(8, "little")
        return kind.layout.unpack_from(register)[0]

    def _count_call(self) -> None:
        run = self.engine.run
        count = self._counted[1] + 1 if self._counted[0] is run else 1
        self._counted = (run, count)
        if self._unguarded is run:
            return
        remedy = "Each takes a new thread. callSequence makes many on one; allowUnsafeCodeExecution() lifts the limit"
        if count > _REFUSE_AFTER:
            raise MemscopeError(Code.LIMIT_EXCEEDED, f"A run may make {_REFUSE_AFTER} native calls. {remedy}.")
        if count == _WARN_AFTER + 1:
            run.output.add_line(
                f"Warning: over {_WARN_AFTER} of {_REFUSE_AFTER} native calls are made. {remedy}.".encode()
            )

    @contextmanager
    def _reported(self, function: str) -> Iterator[None]:
        try:
            yield
        except MemscopeError as error:
            self.engine.run.output.add_line(encode_text(f"{function} error: {error.error} - {error}"))
            raise


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except MemscopeError as error:
        raise MemscopeError(error.error, f"{what}: {error}") from None
