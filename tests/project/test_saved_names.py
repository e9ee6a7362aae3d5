"""Names in real runs: what they carry, and what they outlast."""

import struct
from pathlib import Path

from memscope_mcp.project.projects import open_project, project_of
from memscope_mcp.project.records import Name, Place, Signature
from memscope_mcp.project.signatures import Signatures
from tests.support.child import DATA_MARKER, ENGINE, HEALTH, LIBRARY_SUFFIX, REBUILT, Child, built_for, copy_as
from tests.support.freezing import wait_until
from tests.support.marks import both_widths, needs_x64


def number_at(child, address):
    return struct.unpack("<i", child.peek(address, 4))[0]


def define(server, name, x, options=""):
    """`x` is Lua. Returns the name's row."""
    return server.lua(f"return defineName('{name}', {x}, {{{options}}})")


def rows_of(server):
    return {row["name"]: row for row in server.lua("return listNames()")}


def file_of(server, child):
    return Path(server.ok("attach", pid=child.pid)["scripts_dir"], "project.toml")


@needs_x64
def test_names_in_another_run_with_another_server_and_in_a_dump(server, other_server, child, tmp_path):
    today = f"""defineTypes("struct Hero {{ char name[16]; char *title; int mana, health; }};")
        defineName("hero", "[[[{child.name}!the_world]+0x150]+0x18]", {{type = "Hero"}})
        defineName("health", "$hero->health")
        defineName("hurt", makeSignature("{child.name}!hurt_player"))"""
    tomorrow = "freezeValue('$health', 999) return listNames('h*')"
    child.do("world", b=1)
    server.lua(today)
    with Child() as restarted:
        health = restarted.do("world", b=2)
        account = other_server.ok("attach", pid=restarted.pid)["project"]
        assert (account["names"], account["build_changed"]) == (["hero", "health", "hurt"], False)
        assert other_server.ok("read", address="$health")["value"] == 731
        hero, field, code = other_server.lua(tomorrow)
        assert (hero["value"]["health"], field["address"], number_at(restarted, health)) == (999, health, 999)
        assert code["address"] == restarted.own_symbol("hurt_player")
        other_server.ok("lua", script=f"defineName('heap', {health}, {{type = 'int32'}})")
        server.ok("lua", script=f"defineName('elsewhere', {child.place(b'1')})")
        other_server.lua(f"saveDump([[{tmp_path / 'run.dmp'}]]) detach()")
    server.lua(f"openDump([[{tmp_path / 'run.dmp'}]])")
    assert server.lua("return {readValue('$hero').health, getAddress('$hurt')}") == [999, code["address"]]
    assert server.lua("return readValue('$heap')") == 999
    server.lua_failure("TARGET_CHANGED", "readValue('$elsewhere', 'uint8')")
    assert server.lua("return assemble('$hurt', 'jmp near $hurt+0x15')") == "E9 10 00 00 00"
    server.lua("detach()")


@both_widths
def test_a_name_carries_its_shape_to_every_reader_and_writer(server, child):
    block = child.place(struct.pack("<3i", 1, 2, 3) + b"Bob\0\0\0\0\0" + "Zoë\0".encode("utf-16-le") + b"\xab\xcd\xf5")
    child.poke(child.own_symbol("current_player"), child.pointer(block))
    define(server, "base", f"'[{child.name}!current_player]'")
    shapes = {
        "1st": ("0", "type = 'int32'", 1, 7),
        "numbers": ("4", "type = 'int32', count = 2", [2, 3], [8, 9]),
        "नाम": ("0xC", "type = 'cstring'", "Bob", "Al"),
        "short": ("0xC", "type = 'cstring', count = 8", "Al", "Cecilia"),
        "wide": ("0x14", "type = 'wstring', count = 4", "Zoë", "Bö"),
        "raw": ("0x1C", "type = 'bytes', count = 2", "AB CD", "01 02"),
        "flags": ("0x1C", "type = 'uint32', bit_offset = 18, bits = 3", 5, 2),
    }
    for name, (offset, options, old, new) in shapes.items():
        assert "value" in define(server, name, f"'$base+{offset}'", options)
        assert server.ok("read", address=f"${name}")["value"] == old
        server.ok("write", address=f"${name}", value=new)
        assert server.ok("read", address=f"${name}")["value"] == new
        server.lua(f"writeValue('${name}', nil, readValue('${name}'))")
    expected = struct.pack("<3i", 7, 8, 9) + b"Cecilia\0" + "Bö\0\0".encode("utf-16-le") + b"\x01\x02\xe9"
    assert child.peek(block, len(expected)) == expected
    server.fails("VALUE_OUT_OF_RANGE", "write", address="$short", value="Cornelius")
    server.fails("VALUE_OUT_OF_RANGE", "write", address="$flags", value=8)
    scope = {"kind": "range", "start": "$base", "end_exclusive": "$base+0x20"}
    assert server.ok("scan", pattern="01 02 E9", scope=scope)["matches"][0]["address"] == f"0x{block + 0x1C:X}"
    server.lua("freezeValue('$short', 'Di') freezeValue('$numbers', {5, 6}) freezeValue('$raw', '03 04')")
    assert (child.peek(block + 4, 11), child.peek(block + 0x1C, 2)) == (struct.pack("<2i", 5, 6) + b"Di\0", b"\3\4")


def test_frozen_bit_fields_share_a_byte_with_each_other_and_the_program(server, child):
    byte = child.own_symbol("zeroed_globals")
    define(server, "low", byte, "bits = 2")
    define(server, "high", byte, "type = 'uint8', bit_offset = 6, bits = 2")
    server.lua("freezeValue('$low', 3) freezeValue('$high', 1)")
    for others in (0b10_0101_00, 0b00_1100_00):
        child.poke(byte, bytes([others]))
        wait_until(lambda others=others: child.peek(byte, 1)[0] == others & 0b00_1111_00 | 0b01_0000_11)
    assert server.lua("return undoChanges().conflicts") in ([], {})
    assert child.peek(byte, 1)[0] == 0b00_1100_00


@both_widths
def test_a_freeze_follows_its_name_but_not_to_another_type(server, child, bits):
    child.do("world", b=1)
    path = f"'[[[{child.name}!the_world]+0x150]+0x18]+{HEALTH[bits]}'"
    define(server, "health", path, "type = 'int32'")
    server.lua("freezeValue('$health', 999)")
    health = child.do("respawn")
    wait_until(lambda: number_at(child, health) == 999)
    server.ok("lua", script=f"defineName('health', {path}, {{type = 'uint8'}})")
    assert "another type" in wait_until(lambda: server.lua("return listFreezes()[1].problem"))


@both_widths
def test_a_number_becomes_an_offset_or_holds_for_one_run(server, child):
    marker, heap = child.do("own_marker"), child.place(b"\7\0\0\0")
    offset = marker - server.lua(f"return getModuleBase('{child.name}')")
    assert define(server, "marker", marker)["expression"] == f"{child.name}+0x{offset:X}"
    assert define(server, "path", f"'[{marker:X}h]+A+10'")["expression"] == f"[{child.name}+0x{offset:X}]+0xA+0x10"
    reply = server.ok("lua", script=f"return defineName('heap', {heap}, {{type = 'int32'}}).value")
    assert (reply["results"]["return"], "scanPointerPaths" in reply["note"]) == (7, True)
    server.ok("attach", pid=child.pid)
    assert server.lua("return readValue('$heap')") == 7
    with Child(child.path) as restarted:
        server.ok("attach", pid=restarted.pid)
        assert "scanPointerPaths" in server.fails("INVALID_ADDRESS", "read", address="$heap+4")["detail"]
        assert rows_of(server)["marker"]["address"] == restarted.do("own_marker")


@needs_x64
@both_widths
def test_after_an_update(server, child, tmp_path, bits):
    # An update can also change the version in a library's file name.
    versions = ("", "") if LIBRARY_SUFFIX == ".dll" else (".1", ".2")
    old, new = (
        copy_as(built_for(bits, build), tmp_path / build.stem / f"engine{LIBRARY_SUFFIX}{version}")
        for build, version in zip((ENGINE, REBUILT), versions, strict=True)
    )
    offset = child.symbol(old, "fight") - server.lua("return getModuleBase('engine')")
    for name in ("bare", "also_bare"):
        define(server, name, f"'engine+{offset:#x}'")
    define(server, "inner", "'$bare+1'")
    define(server, "base", "'engine'")
    define(server, "from_base", f"'$base+{offset:#x}'")
    define(server, "symbol", "'engine!fight'")
    define(server, "signed", "makeSignature('engine!fight')")
    assert len(rows_of(server)["signed"]["expression"].split(" in ")[0].split()) >= 12
    with Child(child.path) as updated:
        fight = updated.symbol(new, "fight")
        assert server.ok("attach", pid=updated.pid)["project"]["build_changed"] is True
        stale = server.lua("return getModuleBase('engine')") + offset
        define(server, "fresh", f"'engine+{offset + fight - stale:#x}'")

        def addresses():
            return {name: row.get("address") for name, row in rows_of(server).items()}

        found = {"symbol": fight, "signed": fight, "fresh": fight, "base": stale - offset, "from_base": None}
        assert (fight != stale, addresses()) == (True, found | dict.fromkeys(("bare", "also_bare", "inner")))
        assert "confirmOffsets" in server.lua_failure("TARGET_CHANGED", "readValue('$inner', 'int32')")["detail"]
        server.lua("confirmOffsets('bare')")
        assert addresses() == found | {"bare": stale, "inner": stale + 1, "also_bare": None}
        server.lua("confirmOffsets()")
        assert addresses()["also_bare"] == stale
        assert server.ok("attach", pid=updated.pid)["project"]["build_changed"] is False


def test_an_exported_offset_stays_tied_to_its_build(server, child, tmp_path):
    old, new = (copy_as(build, tmp_path / build.stem / f"engine{LIBRARY_SUFFIX}") for build in (ENGINE, REBUILT))
    path, tables = file_of(server, child), (tmp_path / "loaded.CT", tmp_path / "not_loaded.CT")
    child.do("load", text=str(old))
    define(server, "bare", f"'{old.name}+1'")
    define(server, "symbol", f"'{old.name}!fight'")
    server.lua(f"exportCheatTable([[{tables[0]}]])")
    with Child(child.path) as updated:
        server.ok("attach", pid=updated.pid)
        server.ok("lua", script=f"assert(exportCheatTable([[{tables[1]}]]))")
        fight = updated.symbol(new, "fight")
        for table in tables:
            path.unlink()
            server.lua(f"importCheatTable([[{table}]])")
            assert server.lua("return getAddress('$symbol')") == fight
            server.lua_failure("TARGET_CHANGED", "readValue('$bare', 'uint8')")


def test_an_offset_without_a_build_belongs_to_that_of_its_first_use(server, child, tmp_path):
    old, new = (copy_as(build, tmp_path / build.stem / f"engine{LIBRARY_SUFFIX}") for build in (ENGINE, REBUILT))
    (path := file_of(server, child)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(by_hand := f'version = 1\n[names.a]\nexpression = "{old.name}+1"\ntype = "uint8"\n')
    child.do("load", text=str(old))
    first = server.ok("read", address="$a")["value"]
    with Child(child.path) as updated:
        updated.do("load", text=str(new))
        server.ok("attach", pid=updated.pid)
        server.lua_failure("TARGET_CHANGED", "readValue('$a')")
        path.write_text(f'{by_hand}[builds]\n"{child.name}" = "older"\n')  # the library may have been updated with it
        server.lua_failure("TARGET_CHANGED", "readValue('$a')")
        assert server.lua("confirmOffsets() return readValue('$a')") == first
        assert new.name in path.read_text().split("[builds]")[1]


@needs_x64
@both_widths
def test_a_signature_that_is_made_under_a_patch_is_of_the_original_code(server, child):
    place = child.own_symbol("hurt_player")
    signature = server.lua(f"return makeSignature({place})")
    stored = define(server, "before", f"makeSignature({place})")["expression"]
    reply = server.ok("lua", script=f"nopInstructions({place}, 2) return makeSignature({place})")
    assert (reply["results"]["return"], "original code" in reply["note"]) == (signature, True)
    row = server.ok("lua", script=f"return defineName('after', makeSignature({place}))")["results"]["return"]
    assert (row["expression"], row["address"]) == (stored, place)


def test_types_are_removed_with_their_texts(server, child):
    server.ok("lua", script="defineTypes('typedef int A;') defineTypes('typedef char A, B;')")
    server.lua("defineTypes('struct C { B b; };') defineTypes('typedef int D;')")
    assert "struct C" in server.lua_failure("INVALID_STATE", "removeTypes('A')")["detail"]
    assert server.lua("return {removeTypes('user!C'), removeTypes('A')}") == [["C"], ["A", "B"]]
    server.lua_failure("UNKNOWN_TYPE", "getType('user!A')")
    server.lua_failure("NOT_FOUND", "removeTypes('A')")
    assert (server.lua("return getType('D').size"), file_of(server, child).read_text().count("[[types]]")) == (4, 1)
    server.lua(f"defineName('d', '{child.name}+1', {{type = 'D'}})")
    assert "$d" in server.ok("lua", script="removeTypes('D')")["note"]


@needs_x64
def test_a_signature_is_found_under_any_servers_hook_and_patch(server, other_server, child, tmp_path):
    places = {"hooked": child.symbol(ENGINE, "fight"), "patched": child.own_symbol("hurt_player")}
    for name, address in places.items():
        define(server, name, f"makeSignature({address})")
    server.lua("traceFunction('$hooked') patchBytes('$patched', 'CC CC', {allow_partial = true})")
    server.lua(f"saveDump([[{tmp_path / 'run.dmp'}]])")
    server.ok("modules", refresh=True)
    other_server.ok("attach", pid=child.pid)
    script = "return {hooked = getAddress('$hooked'), patched = getAddress('$patched')}"
    assert (server.lua(script), other_server.lua(script)) == (places, places)
    other_server.ok("attach", dump=str(tmp_path / "run.dmp"))
    assert other_server.lua(script) == places
    other_server.lua("detach()")


def test_all_signatures_of_a_module_take_one_scan(session, child, tmp_path, monkeypatch):
    marker, scans, match = child.do("own_marker"), [], Signatures._match
    monkeypatch.setattr(Signatures, "_match", lambda *given: scans.append(given[1]) or match(*given))
    with session.attach(None, child.pid) as lease:
        open_project(lease.attachment, lambda _: tmp_path, None)
        with project_of(lease).changing() as contents:
            for start in range(3):
                signature = Signature(child.name, DATA_MARKER[start:].hex(" "), offset=1)
                contents.names[f"n{start}"] = Name(f"n{start}", Place(signature))
        found = [lease.program.resolve(f"$n{start}") - marker for start in (0, 1, 2, 0)]
    assert (found, len(scans)) == ([1, 2, 3, 1], 1)


def test_what_cannot_be_a_name_is_refused_and_not_stored(server, child):
    define(server, "a", f"'{child.name}!data_marker'")
    define(server, "b", "'$a+1'")
    before = (path := file_of(server, child)).read_bytes()
    for code, arguments, cause in (
        ("INVALID_ADDRESS", "'a', '[$b]'", "$a -> $b -> $a"),
        ("NOT_FOUND", "'c', '$bb'", "Did you mean 'b'"),
        ("INVALID_ARGUMENT", "'my hp', '$a'", "letters, digits"),
        ("INVALID_ADDRESS", "'c', '$a+10'", "ambiguous"),
        ("UNKNOWN_TYPE", "'c', '$a', {type = 'int23'}", "int23"),
        ("UNKNOWN_TYPE", "'c', '$a', {type = 'float', bits = 2}", "bit-field"),
        ("INVALID_ARGUMENT", "'c', '$a', {count = 2}", "needs a type"),
        ("NOT_FOUND", f"'c', {{module = '{child.name}', pattern = '00 00'}}", "more than one hit"),
        ("NOT_FOUND", f"'c', {{module = '{child.name}', pattern = 'D1 7A 93 E5 00 11'}}", "no hit"),
    ):
        assert cause in server.lua_failure(code, f"defineName({arguments})")["detail"]
    assert path.read_bytes() == before
    assert "used by b" in server.ok("lua", script="removeName('a')")["note"]
    assert "no name 'a'" in rows_of(server)["b"]["problem"]


def test_a_hand_edit_shows_at_once_and_damage_is_left_alone(server, child):
    path, marker = file_of(server, child), f"{child.name}!data_marker"
    path.parent.mkdir(parents=True, exist_ok=True)
    text = 'version = 1\n[[types]]\ntext = "typedef %s Mine;"\n'
    text += f'[names.a]  # mine\nexpression = "{marker}"\ntype = "Mine"\n'
    for kind, value in (("uint8_t ", 0xD1), ("uint16_t", 0x7AD1)):
        path.write_text(text % kind)
        assert server.ok("read", address="$a")["value"] == value
    path.write_text(damaged := text % "int" + 'descripton = "x"\n')
    assert "line 7" in server.ok("attach", pid=child.pid)["project"]["problem"]
    assert server.lua_failure("INVALID_FILE", f"defineName('b', '{marker}')")["line"] == 7
    assert "line 7" in server.fails("INVALID_ADDRESS", "read", address="$a")["detail"]
    assert "line 7" in server.ok("lua", script="defineTypes('typedef char Brief;')")["note"]
    assert (server.read(marker, "Brief"), path.read_text()) == (-47, damaged)
    path.write_text(text % "int")
    server.lua(
        "for _ = 1, 3 do defineTypes('#define N 2\\ntypedef int A;') defineTypes('enum E {X}; typedef int B;') end"
    )
    assert [path.read_text().count(part) for part in ("# mine", "Brief", "int A;", "int B;")] == [1, 1, 1, 1]


def test_a_label_has_its_own_project_unless_it_is_part_of_the_name(server, child, unique):
    for label, folder in ((unique, unique), (child.name[:4].upper(), child.name)):
        server.ok("attach", pid=child.pid, process_name=label)
        define(server, folder[:2], f"'{child.name}!data_marker'")
        account = server.ok("attach", pid=child.pid, process_name=label)["project"]
        assert (Path(account["file"]).parent.name, account["names"]) == (folder, [folder[:2]])


def test_the_account_is_short_and_two_servers_lose_nothing(server, other_server, child):
    other_server.ok("attach", pid=child.pid)
    script = f"for n = 1, 15 do assert(defineName('%s' .. n, '{child.name}!data_marker')) end"
    first = other_server.portal.start_task_soon(other_server.client.call_tool, "lua", {"script": script % "a"})
    server.lua(script % "b")
    assert not first.result().is_error
    (file_of(server, child).parent / "ammo.paths.json").write_text("{}")
    account = server.ok("attach", pid=child.pid)["project"]
    assert (len(account["names"]), account["total_names"], "ammo" in account["saved_paths"]) == (20, 30, True)
    (file_of(server, child).parent / "ammo.paths.json").unlink()
    other_server.lua("detach()")
