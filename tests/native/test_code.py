import random
import shutil
import struct

import pytest

from tests.support.child import C_LIBRARY, ENGINE, PAGE, REBUILT, WINDOWS, Child, copy_as
from tests.support.workloads import Workloads

NAME = ENGINE.name


def texts(server, script):
    return [row["text"] for row in server.lua(f"return {script}")]


def test_from_a_value_to_its_writer_and_that_ones_callers(server, engine):
    watch = server.lua(f"return watchMemory({engine.held_by('first_enemy') + 8}, 4)")
    engine.run("fight", 31)
    (row,) = server.lua(f"return readEvents({watch}).rows")
    assert (row["at"], row["value"]) == (f"{NAME}!{{game::Actor::hurt(int)}}", 700)
    function = server.lua(f"return getFunctionRange('{row['at']}+1')")
    assert (function["start"], function["name"], function["size"]) == (row["address"], "game::Actor::hurt", 4)
    assert texts(server, f"disassemble('{row['at']}')") == [row["text"], "ret"]
    callers = server.lua(f"return findXrefs({function['start']}, {{kind = 'call'}})")
    assert {each["at"].rpartition("+")[0] for each in callers} == {
        f"{NAME}!fight",
        f"{NAME}!{{game::Actor::hurt(float)}}",
    }


def test_symbols_by_any_of_their_names(server, child, engine):
    rows = server.lua(f"return findSymbols('{NAME}!GAME::actor::h?rt')")
    assert {(row["signature"], row["mangled"]) for row in rows if "@" not in row["name"]} == {
        ("game::Actor::hurt(int)", "_ZN4game5Actor4hurtEi"),
        ("game::Actor::hurt(float)", "_ZN4game5Actor4hurtEf"),
    }
    for row in rows:
        assert (
            server.lua(f"return {{getAddress('{row['at']}'), getAddress('{NAME}!{row['mangled']}')}}")
            == [row["address"]] * 2
        )
    assert (
        "hurt(float)"
        in server.fails("INVALID_ADDRESS", "read", address=f"{NAME}!game::Actor::hurt", type_name="u8")["detail"]
    )
    assert server.read(f"{NAME}!game::kills", "int32") == 0
    holder = child.place(struct.pack("<Q", server.lua(f"return getAddress('{NAME}!game::reward+2')")))
    assert server.ok("dump", address=holder, size=8)["entries"][0]["symbol"] == f"{NAME}!game::reward+0x2"
    trace = server.lua(f"return traceFunction('{NAME}!game::reward')")
    engine.run("fight", 1)
    assert server.lua(f"return readEvents({trace}).rows[1].at").startswith(f"{NAME}!fight+")


def test_imports_have_names_and_references_go_through_them(server, child):
    imported, holder = ("VirtualProtect", "kernel32.dll") if WINDOWS else ("mprotect", C_LIBRARY)
    function = child.symbol(holder, imported)
    for _ in ("before its first call has bound it", "afterwards"):
        server.ok("modules", refresh=True)
        assert server.lua(f"return getAddress('{child.name}!{imported}')") == function
        rows = server.lua(f"return findXrefs({function}, {{modules = {{'{child.name}'}}}})")
        assert rows
        assert {row["via"] for row in rows} <= {f"{child.name}!{imported}@{way}" for way in ("plt", "iat", "thunk")}
        assert all(row["via"] in row["text"] for row in rows)
        assert "call" in {row["kind"] for row in rows}
        child.map()
    assert server.ok("lua", script=f"return resolveExport('{child.name}', '{imported}')")["results"] == {}


def test_bytes_inside_another_instruction_are_no_reference(server, child):
    start = server.lua(f"return getAddress('{child.name}!describe_player')")
    goal = child.own_symbol("add_numbers")

    def call_at(place):
        return b"\xe8" + struct.pack("<i", goal - place - 5)

    code = b"\x48\xb8" + call_at(start + 2) + bytes(3) + call_at(start + 10) + b"\xc3"  # mov rax, imm64; call; ret
    server.lua(f"patchBytes({start}, '{code.hex()}')")
    assert [(row["address"], row["kind"]) for row in server.lua(f"return findXrefs({goal})")] == [(start + 10, "call")]


def test_adjacent_tail_calls_are_all_references(server, child):
    start, goal = (child.own_symbol(name) for name in ("describe_player", "add_numbers"))
    places = range(start, start + 20, 5)
    code = b"".join(b"\xe9" + struct.pack("<i", goal - place - 5) for place in places)
    server.lua(f"patchBytes({start}, '{code.hex()}')")
    assert [row["address"] for row in server.lua(f"return findXrefs({goal})")] == list(places)


def test_disassembly_shows_the_code_under_a_hook_and_says_where_it_is_unsure(server, child, engine):
    before = server.lua(f"return {{disassemble({engine['fight']}), makeSignature({engine['fight']})}}")
    server.lua(f"traceFunction({engine['fight']})")
    reply = server.ok("lua", script=f"return {{disassemble({engine['fight']}), makeSignature({engine['fight']})}}")
    assert (reply["results"]["return"], child.peek(engine["fight"], 1)) == (before, b"\xe9")
    long = next(row for row in before[0] if len(row["bytes"]) > 6)
    assert "inside the instruction" in server.ok("lua", script=f"disassemble({long['address'] + 1}, 1)")["note"]
    end = child.place_before_a_hole(b"\x90\x06\xc3\x48")
    reply = server.ok("lua", script=f"return disassemble({end}, 9)")
    assert [(row["bytes"], row["text"]) for row in reply["results"]["return"]] == [
        ("90", "nop"),
        ("06", "(bad)"),
        ("C3", "ret"),
        ("48", "(bad)"),
    ]
    assert "ends after 4" in reply["note"]


def test_a_signature_survives_a_rebuild(server, engine):
    names = ("fight", "add_at", "game::reward", "{game::Actor::hurt(float)}", "join_adders")
    signatures = [
        server.ok("lua", script=f"return makeSignature('{NAME}!{name}')")["results"]["return"] for name in names
    ]
    old_code = [server.lua(f"return readBytesHex('{NAME}!{name}', 32)") for name in names]
    with Child() as child:
        child.do("load", text=str(REBUILT))
        server.ok("attach", pid=child.pid)
        for name, signature in zip(names, signatures, strict=True):
            hits = f"AOBScan('{signature['pattern']}', {{scope = {{kind = 'modules', names = {{'{REBUILT.name}'}}}}}})"
            found = server.lua(f"local hits = {hits} return {{#hits, hits[1] + {signature['offset']}}}")
            assert found == [1, server.lua(f"return getAddress('{REBUILT.name}!{name}')")], name
        assert old_code != [server.lua(f"return readBytesHex('{REBUILT.name}!{name}', 32)") for name in names]


def test_bad_input(server, child):
    heap, data = child.map(), child.own_symbol("data_marker")
    for call, code in [
        (f"findXrefs({heap})", "INVALID_ADDRESS"),
        (f"makeSignature({data})", "INVALID_ADDRESS"),
        (f"getFunctionRange({data})", "NOT_FOUND"),
        (f"symbolAt('{child.name}!Stat<int>::add')", "INVALID_ADDRESS"),
        ("disassemble(16)", "READ_ERROR"),
        (f"disassemble({heap}, -1)", "INVALID_ARGUMENT"),
        ("findSymbols('nowhere!x')", "MODULE_NOT_FOUND"),
        (f"symbolAt('{child.name}!{{open')", "INVALID_ADDRESS"),
    ]:
        server.lua_failure(code, call)
    assert server.lua(f"return symbolAt({heap})") == f"0x{heap:X}"


def test_wiped_headers_cost_the_names_and_nothing_else(server, child, engine):
    fight, code = engine["fight"], server.lua(f"return disassemble({engine['fight']}, 8)")
    child.protect(base := server.lua(f"return getModuleBase('{NAME}')"), "rw")
    child.poke(base, bytes(PAGE))
    server.ok("modules", refresh=True)
    reply = server.ok("lua", script=f"return {{symbolAt({fight}), disassemble({fight}, 8), makeSignature({fight})}}")
    place, rows, signature = reply["results"]["return"]
    assert (place.startswith(f"{NAME}+0x"), "headers" in reply["note"], signature["offset"] >= 0) == (True, True, True)
    assert [row["bytes"] for row in rows] == [row["bytes"] for row in code]
    assert "headers" in server.lua_failure("NOT_FOUND", f"getFunctionRange({fight})")["detail"]


@pytest.mark.parametrize("seed", range(4))
def test_damaged_tables_give_fewer_names_or_a_clear_error(server, child, engine, seed):
    rng, base, fight = random.Random(seed), server.lua(f"return getModuleBase('{NAME}')"), engine["fight"]
    child.protect(base, "rw")
    whole = child.peek(base, 0x400)
    for _ in range(6):
        for _ in range(10):
            child.poke(base + rng.randrange(0x3FC), rng.randbytes(4))
        server.ok("modules", refresh=True)
        calls = (
            f"{name}({fight})" for name in ("symbolAt", "disassemble", "findXrefs", "makeSignature", "getFunctionRange")
        )
        reply = server.ok("lua", script=f"{' '.join(calls)} return symbolAt({fight})", timeout=20)
        assert reply["results"]["return"] in (f"{NAME}!fight", f"{NAME}+0x{fight - base:X}", f"0x{fight:X}")
        codes = {reason.split(": ")[1] for reason in reply.get("warnings", {}).get("reasons", ())}
        assert codes <= {"INVALID_ADDRESS", "NOT_FOUND"}
        child.poke(base, whole)


def test_a_file_of_another_build_gives_no_names(server, child, tmp_path):
    library = copy_as(ENGINE, tmp_path / "é dir" / NAME)
    fight = Workloads(child, library)["fight"]
    script = f"return {{symbolAt({fight}), #findSymbols('{NAME}!{'game::reward' if WINDOWS else '*keep_adding'}')}}"
    if WINDOWS:
        whole = ENGINE.with_suffix(".pdb").read_bytes()
        for content, cause in [
            (REBUILT.with_suffix(".pdb").read_bytes(), "another build"),
            (whole[:9000], "cannot be read"),
        ]:
            library.with_suffix(".pdb").write_bytes(content)
            server.ok("modules", refresh=True)
            reply = server.ok("lua", script=script)
            assert (reply["results"]["return"], cause in reply["note"]) == ([f"{NAME}!fight", 0], True)
        library.with_suffix(".pdb").write_bytes(whole)
    else:
        library.unlink()
        shutil.copy(REBUILT, library)
    server.ok("modules", refresh=True)
    found = server.ok("lua", script=script)["results"]["return"]
    assert found == [f"{NAME}!fight", int(WINDOWS or child.files_can_be_followed())]
