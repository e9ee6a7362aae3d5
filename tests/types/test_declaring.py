"""`defineTypes` through a client."""

import struct

from tests.support.child import EXE, PROGRAMS, Child, built_for
from tests.support.manual import examples
from tests.support.marks import both_widths


def define(server, text):
    """Return the status of each type, and the notes."""
    reply = server.ok("lua", script=f"return assert(defineTypes([==[{text}]==]))")
    return {row["name"]: row["status"] for row in reply["results"]["return"]}, reply.get("note")


@both_widths
def test_declared_types_are_read_and_written(server, child, bits):
    define(
        server,
        "enum Side : BYTE { LEFT, RIGHT }; struct Crab { Side side @ 3; Crab *mate; Vector3 at; int legs : 4; };",
    )
    mate = child.place(bytes(64))
    at = child.place(struct.pack(f"<3xB{'Q' if bits == 64 else 'I'}3fi".replace("Q", "4xQ"), 1, mate, 1, 2, 3, 0x7F))
    crab = server.read(at, "Crab")
    assert (crab["side"], crab["at"], crab["legs"]) == ("RIGHT", {"x": 1, "y": 2, "z": 3}, -1)
    assert server.lua(f"return readValue({at}, 'user!Crab', {{depth = 1}}).mate.side") == "LEFT"
    server.ok("write", address=mate, type_name="Crab", value={"side": "RIGHT"})
    assert child.peek(mate, 4) == b"\0\0\0\1"


def test_the_manuals_example(server):
    (example,) = [example for example in examples("types.md") if "struct Soldier" in example]
    server.lua(example)


def test_redefinition_shows_and_reaches_earlier_types(server):
    define(server, "#define N 2\nstruct In { int a; }; struct Far { In *in; };")
    assert define(server, "struct Out { In in[N]; };") == ({"user!Out": "new"}, None)
    assert define(server, "struct In { int a; };") == ({"user!In": "same"}, None)
    statuses, notes = define(server, "typedef struct { int a, b; } In;")
    assert statuses == {"user!In": "replaced", "user!Out": "changed"}
    assert "redefined In, Out" in str(notes)
    assert server.lua("return getType('Out').size") == 16


def test_a_failure_changes_nothing(server):
    define(server, "#define N 2\nstruct In { int a; }; struct Out { In in; };")
    bad = "#define N 3\\nstruct In { char a; };\\nstruct New { RECT r; };"
    assert server.lua_failure("UNKNOWN_TYPE", f"defineTypes('{bad}')")["line"] == 3
    assert "'Out'" in server.lua_failure("INVALID_DECLARATION", "defineTypes('typedef void In;')")["detail"]
    server.lua_failure("LIMIT_EXCEEDED", "defineTypes(string.rep(' ', 3 << 20))")
    server.lua_failure("UNKNOWN_TYPE", "getType('user!New')")
    assert server.lua("return defineTypes('typedef In Both[N];')[1].size") == 8


def test_they_outlive_a_refresh_a_reconnection_and_an_attach(shared_server, spawn, unique):
    server, first = shared_server, spawn(unique)
    server.ok("attach", process_name=unique)
    define(server, "typedef short Kept;")
    server.ok("modules", refresh=True)
    assert server.read(first.place(b"\1\0"), "Kept") == 1
    first.kill()
    second = spawn(unique)
    assert server.read(second.place(b"\2\0"), "Kept") == 2
    server.ok("attach", pid=second.pid)
    assert server.lua("return getType('Kept').size") == 2


def test_a_declared_type_serves_in_a_cast_and_a_freeze(server, child):
    define(server, "struct Hero { int health @ 0x1C; Hero *friends[2]; };")
    other = child.place(bytes(0x1C) + struct.pack("<i", 731))
    hero = child.place(bytes(0x28) + struct.pack("<Q", other))
    field = f"((Hero*){hero:#x})->friends[1]->health"
    assert server.lua(f"return readValue('{field}')") == 731
    server.lua(f"freezeValue('{field}', nil, 999)")
    assert child.peek(other + 0x1C, 4) == struct.pack("<i", 999)


def test_a_huge_text_stops_at_the_timeout_and_changes_nothing(server):
    fields = "for n = 1, 120000 do rows[n] = ('int (*f%x)[2];'):format(n) end"
    script = f"local rows = {{}} {fields} defineTypes('struct Huge {{' .. table.concat(rows) .. '}};')"
    assert server.call("lua", script=script, timeout=0.5)["error"] == "TIMEOUT"
    server.lua_failure("UNKNOWN_TYPE", "getType('Huge')")


@both_widths
def test_a_program_of_gcc_or_mingw_has_its_own_long_double(shared_server, bits):
    with Child(built_for(bits, PROGRAMS / f"containers{EXE}")) as program:
        shared_server.ok("attach", pid=program.pid)
        size = shared_server.lua("return defineTypes('struct A { char c; long double x; };')[1].size")
    assert size == (32 if bits == 64 else 16)
