"""Traces and watches, and reading what they have recorded."""

from typing import TYPE_CHECKING, Any

from memscope_mcp.errors import Code, MemscopeError, quoted, shortened
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.events import CALL_EXAMPLE, MOST_WAIT_MS, EventFunctions, capped_limit
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import (
    Address,
    ExactOptions,
    Integer,
    Options,
    Place,
    Places,
    Text,
    Value,
    argument,
    located,
)
from memscope_mcp.lua.state import type_name
from memscope_mcp.program.program import Program
from memscope_mcp.tracing.event_stacks.sizes import MOST_CALLERS
from memscope_mcp.values.types import Scalar, scalar

if TYPE_CHECKING:
    from memscope_mcp.tracing.arguments import TracedType
    from memscope_mcp.tracing.following import Following
    from memscope_mcp.tracing.options import TraceOptions

_MOST_FUNCTIONS = 4096
_TRACE = 'local id = traceFunction("game.exe!add_numbers", {args = {"int32", "int32"}, ret = "int32"})\n'


class TracesAndWatches(EventFunctions):
    @lua_function("traceFunction", fails=Fails.ERROR_TABLE, example=f"{_TRACE}id --> 1")
    def trace(self, address: Value, options: ExactOptions = None) -> int:
        """Records every call of a function, on all threads, until stopEvents or detach; gives an id for readEvents.
        A list of functions becomes one trace, which is far quicker than one for each; each row then has its function's
        name. If any is refused, none is traced, and the error's refused lists them as {index, name, error, detail}.
        options: args, a list of types such as "int32", "ptr", "float", "double", "cstring" or "wstring" (by default
        four "int64"), also behind the argument, as "int32@0x10" or "cstring@[+8]"; ret ("int64", or "void"). These
        may be the program's own types: an enum gives its names, and "game!Player *" a copy of the structure. max_text
        (1024 characters); intercept_return. where = {arg = 2, equals = "key"}, or a list of such, keeps only some
        calls; other tests are not_equals, starts_with, min and max, and type overrides that in args. count_by =
        "caller" or an argument's number counts the calls instead of recording them. stack = N gives each row its
        callers, up to 64."""
        from memscope_mcp.tracing.options import trace_options

        if type_name(address) == "table":
            places = argument("address", Places, address, self.engine.interpreter)
            return self._trace_list(places, trace_options(options, self.session.resolve, self._described_type))
        start = argument("address", Address, address, self.engine.interpreter)
        wanted = trace_options(options, self.session.resolve, self._described_type)
        with self.parts.tracing.use() as instruments:
            hook = instruments.traces.start(start, wanted)
        if wanted.count_by is None:
            self.note_missing_results(hook)
        return hook.id

    def _trace_list(self, places: list[int | str], wanted: "TraceOptions") -> int:
        """Trace all of the functions as one, and return its id; or raise with each refusal, and trace none."""
        if not 1 <= len(places) <= _MOST_FUNCTIONS:
            detail = f"A trace takes 1 to {_MOST_FUNCTIONS} functions, not {len(places)}."
            raise MemscopeError(Code.INVALID_ARGUMENT, detail)
        with self.parts.tracing.use() as instruments:
            traces, symbols = instruments.traces, instruments.installer.attachment.program.symbols
            names = [place if isinstance(place, str) else symbols.describe(place) for place in places]
            addresses, refusals = self._resolved(places)
            outcomes = traces.examine_all(list(addresses.values()), wanted, self.engine.run.check)
            functions = []
            for index, outcome in zip(addresses, outcomes, strict=True):
                if isinstance(outcome, MemscopeError):
                    refusals[index] = outcome
                else:
                    functions.append(outcome)
            if refusals:
                raise _list_refused(names, refusals)
            number = traces.start_all(functions, names, wanted)
            hooks = traces.by_id[number].hooks
        entry_only = [f"{name} ({hook.entry_only})" for name, hook in zip(names, hooks, strict=True) if hook.entry_only]
        if entry_only and wanted.count_by is None:
            listing = shortened(", ".join(entry_only), 400)
            self.engine.run.note(f"Trace {number} records no results for {len(entry_only)} of its functions: {listing}")
        return number

    def _resolved(self, places: list[int | str]) -> tuple[dict[int, int], dict[int, MemscopeError]]:
        """Return the addresses of some places, and why the others have none. Both are by the index in `places`."""
        addresses, refusals = {}, {}
        for index, place in enumerate(places):
            self.engine.run.check()
            try:
                addresses[index] = self.session.resolve(place)
            except MemscopeError as error:
                refusals[index] = error
        return addresses, refusals

    @lua_function(
        "watchMemory",
        fails=Fails.ERROR_TABLE,
        example='local id = watchMemory(player, 4, "access")\n'
        'executeCode("game.exe!describe_player", player, alloc(64), 64)\n'
        "readEvents(id).rows --> {{count = 1, value = 731}}",
    )
    def watch(self, address: Place, size: Options = None, on: Text = "write", options: Options = None) -> int:
        """Records which instructions write some bytes, or with on = "access" read or write them, on all threads, until
        stopEvents or detach; gives an id for readEvents. size is 1, 2, 4 or 8, or a type such as "float", and the
        address a multiple of it; by default it is 4, or the type of a field that the address names. Four can be armed.
        options: stack = N gives each row its callers, up to 64; there is then a row for each instruction and stack."""
        from memscope_mcp.analysis.field_names import FieldNames
        from memscope_mcp.program.collectors import steadily

        following = self._following(address)
        start = following.address if following else located("address", address, self.engine.interpreter)
        callers = option_fields(options, "stack").integer("stack", 0, 0, MOST_CALLERS)
        if type(size) is int and size in (1, 2, 4, 8):
            size = "uint8" if size == 1 else f"int{8 * size}"
        if on not in ("write", "access"):
            detail = f'The processor watches for "write" or for "access", which includes reads; not for {quoted(on)}.'
            raise MemscopeError(Code.INVALID_ARGUMENT, detail)
        with self.parts.tracing.use() as instruments:
            program = instruments.installer.attachment.program
            kind = program.types.find(size) if isinstance(size, str) else None
            if size is None:
                kind = steadily(program, lambda: _own_number(program, address))
            if not isinstance(kind, Scalar):
                detail = f"The processor watches 1, 2, 4 or 8 bytes, or a number's type, not {quoted(size)}."
                raise MemscopeError(Code.INVALID_ARGUMENT, detail)
            name = FieldNames(program, address, start, kind.size).label(start, kind.size)
            number = instruments.watches.start(start, kind, reads=on == "access", callers=callers, name=name)
            if following:
                instruments.watches.follow(number, following)
            return number

    @lua_function(
        "readEvents",
        fails=Fails.ERROR_TABLE,
        example=f"{_TRACE}{CALL_EXAMPLE}readEvents(id).rows --> {{{{args = {{40, 2}}, result = 42}}}}",
    )
    def read(self, id: Integer, limit: Integer = 100, options: Options = None) -> dict[str, Any]:
        """Takes a trace's oldest finished calls: {rows, dropped, pending, running, active}. A row is {sequence, tid,
        caller, at, args, result}; no_result or incomplete says why a value is missing or cut. dropped counts the calls
        lost since the last read, in_children those of them that forked children made, and pending the rows left. It
        also works once the target has ended. A watch has one row for each instruction, the busiest
        first: {address, at, text, count}, the value, tid and registers after its latest access, and the field's
        name if it is known. With where, rejected counts the calls that it left out. With count_by, rows are {key,
        count} since the last read, the busiest first. With stack = N, a row's stack lists its callers as text,
        innermost first, and incomplete says if it ends early.
        options: wait_ms waits that long for the first row, unless the trace or the target ends."""
        limit = capped_limit(limit)
        if wait_ms := option_fields(options, "wait_ms").integer("wait_ms", 0, 0, MOST_WAIT_MS):
            self.wait_for_rows(id, wait_ms / 1000)
        with self.parts.tracing.events() as instruments:
            if id in instruments.watches.by_id:
                reply = instruments.watches.read(id, limit)
                if reply.get("stopped"):
                    self.engine.run.note(f"Watch {id} has stopped. {reply['stopped']}")
                return reply
            events = instruments.traces.read(id, limit, self.most_bytes)
        self.report_incomplete(instruments, "readEvents", events["incomplete"])
        return events

    @lua_function("stopEvents", fails=Fails.ERROR_TABLE, example=f"{_TRACE}stopEvents(id) --> true")
    def stop(self, id: Integer) -> bool:
        """Restores the code of a trace's functions, or disarms a watch. What was recorded can still be read."""
        with self.parts.tracing.events() as instruments:
            (instruments.watches if id in instruments.watches.by_id else instruments.traces).stop(id)
        return True

    def _following(self, address: int | str) -> "Following | None":
        """Return what keeps track of a field in a managed heap, or None for any other address."""
        if not (lease := self.session.current) or not lease.program.instance_sources:
            return None
        from memscope_mcp.program.collectors import is_in_managed_heap, steadily
        from memscope_mcp.tracing.following import Following

        start = steadily(lease.program, lambda: located("address", address, self.engine.interpreter))
        return Following(lease.program, address) if is_in_managed_heap(lease.program, start) else None

    def _described_type(self, name: str, offsets: tuple[int, ...]) -> "TracedType":
        from memscope_mcp.tracing.described import described_type

        with self.session.reading() as program:
            return described_type(program, name, offsets)


def _list_refused(names: list[str], refusals: dict[int, MemscopeError]) -> MemscopeError:
    """Return the error for a list, which has the code of its first refusal and a row for each."""
    rows = [{**refusals[index].fields(), "index": index + 1, "name": names[index]} for index in sorted(refusals)]
    first = min(refusals)
    summary = f"Nothing is traced: {len(rows)} of the {len(names)} functions cannot be, and refused lists them."
    return MemscopeError(refusals[first].error, f"{summary} {names[first]}: {refusals[first].detail}", refused=rows)


def _own_number(program: Program, address: int | str) -> Scalar:
    """Return the type of the number that an address names as a field, or else `int32`."""
    from memscope_mcp.program.types.addresses import field_type
    from memscope_mcp.values.model import as_builtin

    found = field_type(program, address)
    kind = as_builtin(found, program.types.pointer) if found else None
    return kind if isinstance(kind, Scalar) else scalar("int32")
