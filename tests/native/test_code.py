import random
import shutil
import struct

import pytest

from tests.support.child import C_LIBRARY, ENGINE, PAGE, REBUILT, TARGET, WINDOWS, Child, built_for, copy_as
from tests.support.marks import both_widths, only_32_bits
from tests.support.workloads import Workloads

NAME = ENGINE.name


def texts(server, script):
    return [row["text"] for row in server.lua(f"return {script}")]


def rewrite_code(child, address, code):
    """The program does it itself, since a signature leaves out what the server has patched."""
    page, size = address - address % PAGE, address % PAGE + len(code)
    child.protect(page, "rwx", size)
    child.poke(address, code)
    child.protect(page, "rx", size)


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


@both_widths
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


@both_widths
def test_bytes_inside_another_instruction_are_no_reference(server, child):
    start = server.lua(f"return getAddress('{child.name}!describe_player')")
    goal = child.own_symbol("add_numbers")

    def call_at(place):
        return b"\xe8" + struct.pack("<i", goal - place - 5)

    # mov dword [eax+disp32], imm32; call; ret
    code = b"\xc7\x80" + call_at(start + 2) + bytes(3) + call_at(start + 10) + b"\xc3"
    server.lua(f"patchBytes({start}, '{code.hex()}', {{allow_partial = true}})")
    assert [(row["address"], row["kind"]) for row in server.lua(f"return findXrefs({goal})")] == [(start + 10, "call")]


@both_widths
def test_adjacent_tail_calls_are_all_references(server, child):
    start, goal = (child.own_symbol(name) for name in ("describe_player", "add_numbers"))
    places = range(start, start + 20, 5)
    code = b"".join(b"\xe9" + struct.pack("<i", goal - place - 5) for place in places)
    server.lua(f"patchBytes({start}, '{code.hex()}', {{allow_partial = true}})")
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


@both_widths
def test_a_signature_survives_a_rebuild(server, engine, bits):
    names = ("fight", "add_at", "game::reward", "{game::Actor::hurt(float)}", "join_adders")
    signatures = [
        server.ok("lua", script=f"return makeSignature('{NAME}!{name}')")["results"]["return"] for name in names
    ]
    assert len(signatures[0]["pattern"].split()) >= 12
    old_code = [server.lua(f"return readBytesHex('{NAME}!{name}', 32)") for name in names]
    with Child(built_for(bits, TARGET), bits=bits) as child:
        child.do("load", text=str(built_for(bits, REBUILT)))
        server.ok("attach", pid=child.pid)
        for name, signature in zip(names, signatures, strict=True):
            hits = f"AOBScan('{signature['pattern']}', {{scope = {{kind = 'modules', names = {{'{REBUILT.name}'}}}}}})"
            found = server.lua(f"local hits = {hits} return {{#hits, hits[1] + {signature['offset']}}}")
            assert found == [1, server.lua(f"return getAddress('{REBUILT.name}!{name}')")], name
        assert old_code != [server.lua(f"return readBytesHex('{REBUILT.name}!{name}', 32)") for name in names]


@both_widths
def test_a_signature_has_no_byte_that_moves_with_the_module(server, child, engine, tmp_path):
    twin = copy_as(built_for(child.bits, ENGINE), tmp_path / f"twin{ENGINE.suffix}")
    Workloads(child, twin)
    server.ok("modules", refresh=True)
    script = f"""local wrong, signed = {{}}, 0
        local shift = getModuleBase("{twin.name}") - getModuleBase("{NAME}")
        for _, name in ipairs({{"fight", "join_adders", "haunt"}}) do
          for _, row in ipairs(disassemble("{NAME}!" .. name)) do
            local signature = makeSignature(row.address, {{min_length = row.target and 12 or 1}})
            local hits = AOBScan(signature.pattern, {{scope = {{kind = "modules", names = {{"{twin.name}"}}}}}})
            if #hits ~= 1 or hits[1] + signature.offset ~= row.address + shift then wrong[#wrong + 1] = row.at end
            signed = signed + 1
            if signed % 12 == 0 then break end
          end
        end
        return {{wrong, signed > 24, shift ~= 0}}"""
    assert server.lua(script) == [[], True, True]


@both_widths
def test_variables_and_strings_have_names_and_references(server, engine):
    rows = server.lua(f"return findXrefs('{NAME}!game::kills')")
    users = {row["at"].rpartition("+")[0] or row["at"] for row in rows}
    assert users == {f"{NAME}!fight", f"{NAME}!game::reward", f"{NAME}!{{game::Actor::hurt(float)}}"}
    assert all(row["kind"] == "data" and f"{NAME}!game::kills" in row["text"] for row in rows)
    title = server.lua(f"return disassemble('{NAME}!game::Named::title')")
    (row,) = (row for row in title if "string" in row)
    assert row["string"] == "none"
    assert [each["address"] for each in server.lua(f"return findXrefs({row['target']})")] == [row["address"]]


@only_32_bits
def test_absolute_addresses_in_every_form(server, child):
    start, goal = child.own_symbol("describe_player"), child.own_symbol("data_marker")
    name, address = f"{child.name}!data_marker", child.pointer(goal).hex()
    forms = {
        f"a1 {address}": f"mov eax, [{name}]",
        f"8b0485 {address}": f"mov eax, [eax*4+{name}]",
        f"0fb681 {address}": f"movzx eax, byte ptr [ecx+{name}]",
        f"68 {address}": f"push {name}",
        f"c705 {address} {address}": f"mov dword ptr [{name}], {name}",
        f"25 {address}": f"and eax, 0x{goal:X}",
        f"64a1 {address}": f"mov eax, fs:[0x{goal:X}]",
    }
    rewrite_code(child, start, bytes.fromhex(f"{''.join(forms)}c3"))
    assert texts(server, f"disassemble({start}, {len(forms)})") == list(forms.values())
    found = [row["text"] for row in server.lua(f"return findXrefs({goal})") if 0 <= row["address"] - start < 50]
    assert found == [text for text in forms.values() if name in text]
    pattern = server.lua(f"return makeSignature({start}, {{min_length = 28}}).pattern")
    assert "A1 ?? ?? ?? ?? 8B 04 85 ?? ?? ?? ?? 0F B6 81 ?? ?? ?? ?? 68 ?? ?? ?? ?? C7 05" in pattern


@only_32_bits
def test_a_switchs_table_in_the_code_is_no_reference_and_stays_out_of_signatures(server, child):
    start = child.own_symbol("describe_player")
    start += -start % 4
    # Decoded as code, the byte before the table makes `push` of its first entry.
    code = bytes.fromhex("90 90 90 90 90 90 c3 68") + child.pointer(start + 1) * 3 + bytes.fromhex("90 90 90 90 c3")
    rewrite_code(child, start, code)
    pattern = server.lua(f"return makeSignature({start + 6}, {{min_length = 18}}).pattern")
    assert "C3 68" + " ??" * 12 in pattern
    assert server.ok("lua", script=f"return findXrefs({start + 1})")["results"]["return"] == []


@both_widths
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


@both_widths
def test_wiped_headers_cost_the_names_and_nothing_else(server, child, engine):
    fight, code = engine["fight"], server.lua(f"return disassemble({engine['fight']}, 8)")
    child.protect(base := server.lua(f"return getModuleBase('{NAME}')"), "rw")
    child.poke(base, bytes(PAGE))
    server.ok("modules", refresh=True)
    reply = server.ok("lua", script=f"return {{symbolAt({fight}), disassemble({fight}, 8), makeSignature({fight})}}")
    place, rows, signature = reply["results"]["return"]
    assert (place.startswith(f"{NAME}+0x"), "headers" in reply["note"], signature["offset"] >= 0) == (True, True, True)
    assert [row["bytes"] for row in rows] == [row["bytes"] for row in code]
    if child.bits == 64:  # 32-bit code often has no table of functions anyway, so its bounds are guessed
        assert "headers" in server.lua_failure("NOT_FOUND", f"getFunctionRange({fight})")["detail"]


@pytest.mark.parametrize("seed", range(4))
@both_widths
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
