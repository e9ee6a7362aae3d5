"""Scans for numbers, and their refinement."""

from typing import TYPE_CHECKING, Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.making_sets import SetFunctions, SetNumber
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Data, Options, Surplus
from memscope_mcp.scanning.plan import Plan
from memscope_mcp.scanning.scope import WRITABLE_MEMORY, resolve_scope
from memscope_mcp.scanning.scope_argument import scope_option
from memscope_mcp.session.lease import Lease
from memscope_mcp.values.options import Fields
from memscope_mcp.values.types import Scalar

if TYPE_CHECKING:
    from memscope_mcp.scanning.values.condition import Condition
    from memscope_mcp.scanning.values.scan import ValueScan

_NEAR_PLAYER = '{scope = {kind = "range", start = player, end_exclusive = player + 0x80}}'
FOUND = f"local found = scanValue(731, {_NEAR_PLAYER})\n"
_CONDITION_KEYS = ("high", "tolerance", "timeout_ms")


class ValueFunctions(SetFunctions):
    def condition(self, op: Any, value: Any, fields: Fields, types: list[Scalar], *, refines: bool) -> "Condition":
        from memscope_mcp.scanning.values.condition import ABSOLUTE, ALL_OPS, parse_condition

        if isinstance(value, str) and all(scalar.kind == "pointer" for scalar in types):
            value = self.engine.interpreter.resolve(value)
        condition = parse_condition(op, value, fields, types, ALL_OPS if refines else ABSOLUTE)
        if condition.value.is_nan():
            self.engine.run.note("NaN equals nothing, not even itself.")
        elif isinstance(value, int) and value < 0 <= condition.value:
            self.engine.run.note(f"{value} was read as the unsigned number {int(condition.value):#x}.")
        return condition


class ValueScans(ValueFunctions):
    @lua_function(
        "scanValue",
        fails=Fails.ERROR_TABLE,
        example=f"scanValue(731, {_NEAR_PLAYER}) --> {{count = 1, sample = {{{{address = player}}}}}}",
    )
    def first(self, value: Data = None, options: Options = None, *surplus: Surplus) -> dict[str, Any]:
        """Finds a number in all writable memory, or with nil notes every value there, for refineScan. Gives {set,
        count, sample, status}. options: type ("int32", a big-endian one such as "float_be", or a list such as {"int32",
        "float", "double"}); op ("eq", "ne", "lt", "le", "gt", "ge", or "between" with high); tolerance (for floats, by
        default what a display would round to the value: 731 finds 730.5 to 731.5, and the text "1.25e8" finds 1.245e8
        to 1.255e8); alignment (the type's size, and at most 4 in a 32-bit program); scope; timeout_ms."""
        from memscope_mcp.scanning.values.condition import numeric_types

        if isinstance(value, dict) and options is None:
            raise MemscopeError(
                Code.INVALID_ARGUMENT, "The value comes first; for an unknown one, scanValue(nil, {...})."
            )
        fields = option_fields(options, "type", "op", *_CONDITION_KEYS, "alignment", "scope")
        alignment = fields.integer("alignment", 0, 1, 4096)
        scope = WRITABLE_MEMORY if fields.get("scope") is None else scope_option(fields.get("scope"))
        with self.session.lease() as lease:
            types = numeric_types(fields, lease.program.types)
            condition = self._first_condition(value, fields, types)
            # In a 32-bit program, doubles and 64-bit integers need only be at a multiple of 4.
            alignments = {scalar: alignment or min(scalar.size, lease.program.arch.pointer_size) for scalar in types}
            self.session.expect_changes()
            resolved = resolve_scope(scope, lease.program, "options.scope")
            plan = Plan(lease.program.memory, resolved.spans, scope.selects, uncached=scope.uncached)
            found = self._scan(lease, fields).first(plan, condition, alignments)
            if not plan.bytes_planned and not plan.skipped_bytes:
                self.engine.run.note("The scope has no readable memory, so nothing was scanned.")
            elif not found.count and "type" not in fields:
                self.engine.run.note('No int32 fits; type = {"int16", "int32", "float", "double"} tries several types.')
            elif not found.count and isinstance(value, float) and value and value % 10 == 0:
                self.engine.run.note('All digits of a number count. Give what a display shows as text: "1.25e8".')
            return self.keep(lease, found)

    @lua_function(
        "refineScan",
        fails=Fails.ERROR_TABLE,
        example=f'{FOUND}writeInteger(player, 700)\nrefineScan(found.set, "decreased_by", 31).count --> 1',
    )
    def refine(
        self, set: SetNumber, op: Data, value: Data = None, options: Options = None, *surplus: Surplus
    ) -> dict[str, Any]:
        """Reads a set's addresses again and keeps those that fit, as a new set; the old one stays usable. op is one of
        scanValue's, or "changed", "unchanged", "increased", "decreased", "increased_by" or "decreased_by", which
        compare with what that set saw. options: high, tolerance, timeout_ms. status.lost counts freed addresses."""
        from memscope_mcp.scanning.values.scan import ValueSet

        if type(op) in (int, float) and not isinstance(value, int | float | str):
            op, value, options = "eq", op, value or options
        elif isinstance(value, dict) and options is None:
            value, options = None, value
        elif op == "between" and type(options) in (int, float):
            options = {"high": options}
        fields = option_fields(options, *_CONDITION_KEYS)
        earlier = self.parts.sets.of_kind(set, ValueSet)
        condition = self.condition(op, value, fields, earlier.types, refines=True)
        with self.session.lease() as lease:
            scan = self._scan(lease, fields)._replace(memory=earlier.memory_in(lease.program))
            refined = scan.refine(earlier, condition)
            return self.keep(lease, refined, lost=refined.lost)

    def _first_condition(self, value: Any, fields: Fields, types: list[Scalar]) -> "Condition":
        from memscope_mcp.scanning.values.condition import UNKNOWN, Condition

        if value is None:
            fields.bar(("op", "high", "tolerance"), "without a value")
            return Condition(UNKNOWN)
        default_op = "between" if "high" in fields else "eq"
        return self.condition(fields.get("op") if "op" in fields else default_op, value, fields, types, refines=False)

    def _scan(self, lease: Lease, fields: Fields) -> "ValueScan":
        from memscope_mcp.scanning.values.scan import ValueScan

        return ValueScan(lease.program.memory, self.parts.scanner.workers, self.storage(), self.token(lease, fields))
