"""`assemble`, `nopInstructions` and named patches: in this run, in the next, and after an update."""

import pytest

from tests.support.child import ENGINE, LIBRARY, LIBRARY_SUFFIX, REBUILT, built_for, copy_as
from tests.support.client import Server
from tests.support.marks import both_widths, needs_x64

pytestmark = needs_x64
PART = f"part{LIBRARY_SUFFIX}"
FUNCTION, VALUE = f"{PART}!library_function", f"{PART}!library_value"


@pytest.fixture
def start(shared_server, spawn, unique, tmp_path, bits):
    """Starts a run of one program, loads a library into it as `PART`, and attaches."""
    runs = []

    def start(library=LIBRARY, server=shared_server):
        runs.append(child := spawn(unique))
        folder = tmp_path / str(len(runs))
        for earlier in range(1, len(runs)):  # these take the place that it had, where nothing is random
            child.do("load", text=str(copy_as(built_for(bits, library), folder / f"other{earlier}{LIBRARY_SUFFIX}")))
        child.do("load", text=str(copy_as(built_for(bits, library), folder / PART)))
        server.ok("attach", pid=child.pid)
        return child

    return start


def address_of(server, expression):
    return server.lua(f"return getAddress('{expression}')")


def states(server):
    return {row["name"]: row["state"] for row in server.lua("return listPatches()")}


def filled(text, size=24):
    """Lua for instructions at `FUNCTION`, with nops after them up to the end of an instruction."""
    return f"""(function()
        local text = "{text}"
        local room, size = 0, (#assemble("{FUNCTION}", text) + 1) // 3
        for _, row in ipairs(disassemble("{FUNCTION}", {size})) do
          if room < size then room = room + (#row.bytes + 1) // 3 end
        end
        return text .. ("; nop"):rep(room - size)
    end)()"""


@both_widths
def test_what_disassemble_writes_assembles_to_the_same(shared_server, start):
    start(ENGINE)
    script = f"""local wrong, named = {{}}, 0
        for _, name in ipairs({{"fight", "join_adders", "haunt", "add_one"}}) do
          for _, row in ipairs(disassemble("{PART}!" .. name)) do
            local text = row.text
            if text:find("^j") and #row.bytes > 5 and not text:find("%[") then text = text:gsub(" ", " near ", 1) end
            local is_padding = text:find("nop") or text:find("^lea esi, %[esi%]")
            if assemble(row.address, text) ~= row.bytes and not is_padding then wrong[#wrong + 1] = text end
            if text:find("{PART}", 1, true) then named = named + 1 end
          end
        end
        return {{wrong, named > 10}}"""
    assert shared_server.lua(script) == [[], True]
    reply = shared_server.ok("lua", script=f"return assemble('{PART}!fight', 'mov eax, 100')")
    assert (reply["results"]["return"], "decimal: 100" in reply["note"]) == ("B8 64 00 00 00", True)
    error = shared_server.lua_failure("INVALID_ARGUMENT", f"assemble('{PART}!fight', 'nop\\njmp {PART}+10')")
    assert "Line 2" in error["detail"]
    assert "ambiguous" in error["detail"]


@both_widths
def test_nops_replace_whole_instructions_and_are_undone(shared_server, start):
    server, child = shared_server, start()
    rows = server.lua(f"return disassemble('{FUNCTION}')")
    function, before = rows[0]["address"], child.peek(rows[0]["address"], 32)
    long = next(row for row in rows if len(row["bytes"]) > 2)
    assert "is inside" in server.lua_failure("UNSAFE_PATCH", f"nopInstructions({long['address'] + 1})")["detail"]
    assert "only" in server.lua_failure("UNSAFE_PATCH", f"nopInstructions({function}, 500)")["detail"]
    assert "executable" in server.lua_failure("UNSAFE_PATCH", f"nopInstructions('{VALUE}')")["detail"]
    server.lua_failure("INVALID_ARGUMENT", f"nopInstructions({function}, 0)")
    done, size = server.lua(f"return nopInstructions({function}, 2)"), rows[2]["address"] - function
    assert done["replaced"] == [rows[0]["text"], rows[1]["text"]]
    assert child.peek(function, 32) == b"\x90" * size + before[size:]
    assert server.lua("return undoChanges().restored") == 1
    assert child.peek(function, 32) == before


@both_widths
def test_patch_bytes_takes_assembly_but_not_as_plain_text(shared_server, start):
    server, child = shared_server, start()
    assert "assembly =" in server.lua_failure("INVALID_BYTES_FORMAT", f"patchBytes('{FUNCTION}', 'ret')")["hint"]
    server.lua(f"patchBytes('{FUNCTION}', {{assembly = {filled(f'mov eax, [{VALUE}]; ret')}}})")
    assert child.do("call", address_of(server, FUNCTION), 1) == 4242


@both_widths
def test_addresses_in_a_patch_are_those_of_the_run(shared_server, start):
    server, child = shared_server, start()
    first = address_of(server, FUNCTION)
    server.lua(f"""definePatch("value", "{FUNCTION}", {{assembly = {filled(f"mov eax, [{VALUE}]; ret")}}})
        definePatch("as_bytes", "{FUNCTION}", assemble("{FUNCTION}", {filled(f"mov eax, [{VALUE}+4]; ret")}))""")
    assert child.do("call", first, 1) == 4243

    child = start()
    function = address_of(server, FUNCTION)
    assert function != first
    assert states(server) == {"value": "off", "as_bytes": "off"}
    assert server.lua("return {setPatch('value', true).changed, setPatch('value', true).changed}") == [True, False]
    assert child.do("call", function, 1) == 4242
    assert "value is on" in server.lua_failure("UNSAFE_PATCH", "setPatch('as_bytes', true)")["detail"]
    server.lua_failure("INVALID_STATE", f"definePatch('value', '{FUNCTION}', {{assembly = {filled('ret')}}})")
    assert states(server) == {"value": "on", "as_bytes": "unusable"}
    server.lua(f"setPatch('value', false) setPatch('as_bytes', true) writeValue('{VALUE}+4', 'int32', 77)")
    assert child.do("call", function, 1) == 77
    assert server.lua("return undoChanges().restored") == 2
    assert (child.do("call", function, 1), states(server)) == (4243, {"value": "off", "as_bytes": "off"})
    server.lua("removePatch('value')")
    assert states(server) == {"as_bytes": "off"}
    server.lua_failure("NOT_FOUND", "setPatch('value', true)")
    server.lua_failure("INVALID_ARGUMENT", "setPatch('as_bytes', 'off')")


@both_widths
def test_a_patch_by_hand_keeps_the_original_bytes_with_their_addresses(shared_server, start):
    server, child = shared_server, start()
    rows = server.lua(f"return disassemble('{FUNCTION}')")
    script = f"""local count = #disassemble("{FUNCTION}") - 1
        local done = nopInstructions("{FUNCTION}", count)
        local row = definePatch("idle", done.address, done.new)
        return {{row.state, row.expects == done.old}}"""
    assert server.lua(script) == ["on", True]
    long = next(row for row in rows if len(row["bytes"]) > 2)  # only the original code shows that this is a part
    server.lua_failure("UNSAFE_PATCH", f"definePatch('part', {long['address']}, '90')")
    child = start()
    function = address_of(server, FUNCTION)
    before = child.peek(function, 32)
    assert server.lua("return setPatch('idle', true).state") == "on"
    assert server.lua("return setPatch('idle', false).state") == "off"
    assert (child.peek(function, 32), server.lua("return listChanges()")) == (before, [])


@both_widths
def test_a_patch_may_end_within_an_old_address(shared_server, start):
    server = shared_server
    start()
    server.lua(f"""for _, row in ipairs(disassemble("{FUNCTION}")) do
          if row.target then return definePatch("early", row.address, ("90"):rep(#row.bytes // 3 - 1) .. "C3") end
        end""")
    start()
    assert server.lua("return {setPatch('early', true).state, setPatch('early', false).state}") == ["on", "off"]


@both_widths
def test_what_would_be_stale_is_refused(shared_server, start, bits):
    server, child = shared_server, start()
    block, function = child.map(), address_of(server, FUNCTION)
    to_block = filled(f"mov eax, [{block:#x}]; ret")
    error = server.lua_failure("UNSAFE_PATCH", f"definePatch('p', {function}, {{assembly = {to_block}}})")
    assert "in no module" in error["detail"]
    if bits == 32:
        as_number = filled(f"mov eax, {function:#x}; ret")
        error = server.lua_failure("UNSAFE_PATCH", f"definePatch('p', {function}, assemble({function}, {as_number}))")
        assert "may be a number" in error["detail"]
    server.lua_failure("INVALID_ARGUMENT", f"definePatch('p', {function}, readBytes({function}, 4))")
    assert server.lua("return listPatches()") == []
    pointer = f"{PART}!library_pointer"
    server.lua(f"definePatch('data', '{pointer}', {{assembly = '{'dq' if bits == 64 else 'dd'} {VALUE}'}})")
    child = start()
    server.lua("setPatch('data', true)")
    assert child.peek_pointer(address_of(server, pointer)) == address_of(server, VALUE)


@both_widths
def test_after_an_update(shared_server, start):
    server = shared_server
    start(ENGINE)
    offset = server.lua(f"""local call
        for _, row in ipairs(disassemble("{PART}!fight")) do
          if row.text:find("^call") and #row.bytes == 14 then call = row end
        end
        definePatch("signed", makeSignature(call.address, {{min_length = 12}}), "90 90 90 90 90")
        definePatch("bare", call.address, "90 90 90 90 90")
        definePatch("away", makeSignature(call.address, {{min_length = 12}}), {{assembly = "call {PART}!haunt+1"}})
        return call.address - getAddress("{PART}!fight")""")
    child = start(REBUILT)
    place = address_of(server, f"{PART}!fight") + offset
    before = child.peek(place, 5)
    assert states(server) == {"signed": "off", "bare": "unusable", "away": "unusable"}
    server.lua_failure("TARGET_CHANGED", "setPatch('bare', true)")
    assert "another build" in server.lua_failure("TARGET_CHANGED", "setPatch('away', true)")["detail"]
    server.lua("setPatch('signed', true)")
    assert child.peek(place, 5) == b"\x90" * 5
    server.lua("setPatch('signed', false)")
    assert child.peek(place, 5) == before


def test_a_hook_and_foreign_bytes_are_in_the_way(shared_server, start):
    server, child = shared_server, start()
    function = address_of(server, FUNCTION)
    server.lua(f"definePatch('one', {function}, {{assembly = {filled('mov eax, 1; ret')}}})")
    trace = server.lua(f"return traceFunction({function})")
    assert states(server) == {"one": "off"}
    server.lua_failure("ALREADY_HOOKED", "setPatch('one', true)")
    server.lua(f"stopEvents({trace}) nopInstructions({function})")
    assert "undoChanges(1)" in server.lua_failure("UNSAFE_PATCH", "setPatch('one', true)")["detail"]
    server.lua_failure("UNSAFE_PATCH", "setPatch('one', false)")
    server.lua("undoChanges() setPatch('one', true)")
    assert child.do("call", function, 5) == 1
    server.lua("undoChanges()")
    function = next(row["address"] for row in server.lua(f"return disassemble({function})") if len(row["bytes"]) > 2)
    server.lua(f"definePatch('short', {function}, 'C3') setPatch('short', true)")
    server.lua(f"patchBytes({function + 1}, 'CC', {{allow_partial = true}})")
    assert "same instruction" in server.lua_failure("UNSAFE_PATCH", "setPatch('short', false)")["detail"]


def test_another_server_switches_it_off_and_a_read_only_one_only_looks(shared_server, other_server, start):
    child = start()
    function = address_of(shared_server, FUNCTION)
    shared_server.lua(
        f"definePatch('one', {function}, {{assembly = {filled('mov eax, 1; ret')}}}) setPatch('one', true)"
    )
    with Server(shared_server.home, "--read-only") as reader:
        reader.ok("attach", pid=child.pid)
        assert (states(reader), reader.lua(f"return assemble({function}, 'ret')")) == ({"one": "on"}, "C3")
        reader.lua_failure("READ_ONLY", "setPatch('one', false)")
        reader.lua_failure("READ_ONLY", f"nopInstructions({function})")
    other_server.ok("attach", pid=child.pid)
    other_server.lua("setPatch('one', false)")  # the first still has the journal
    assert child.do("call", function, 1) == 4243
    shared_server.lua("setPatch('one', true) detach()")
    other_server.lua("setPatch('one', false) detach()")
    assert child.do("call", function, 1) == 4243
