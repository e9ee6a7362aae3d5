"""Names in both widths, code with several names, and names that fit nothing."""

from tests.support.child import C_FUNCTION, C_LIBRARY, ENGINE, WINDOWS
from tests.support.marks import both_widths

NAME = ENGINE.name
FOLDED = ["game::ammo", "game::gold", "game::score(int)", "game::score(long)", "game::stamina"]


@both_widths
def test_folded_functions_keep_all_their_names(server, engine):
    label = f"{NAME}!{{game::ammo | game::gold | game::score(int) | 2 more}}"
    address = server.lua(f"return getAddress('{NAME}!game::stamina')")
    assert server.lua(f"return {{symbolAt({address}), getAddress('{label}+1')}}") == [label, address + 1]
    assert sorted(server.lua(f"return getFunctionRange({address}).names")) == FOLDED
    assert server.lua(f"return disassemble({address})[1].at") == label
    assert f"call {label}" in [row["text"] for row in server.lua(f"return disassemble({engine['use_folded']})")]
    rows = [row for row in server.lua(f"return findSymbols('{NAME}!game::score')") if row["address"] == address]
    assert [(row["signature"], sorted(row["names"]), row["name_count"]) for row in rows] == [
        (name, FOLDED, 5) for name in FOLDED[2:4]
    ]
    stale = f"{NAME}!{{game::ammo | game::reward}}"
    server.fails("INVALID_ADDRESS", "read", address=stale, type_name="u8")


@both_widths
def test_an_alias_is_no_second_function(server):
    for name in (C_FUNCTION, *(["free", "open", "fopen"] if C_LIBRARY == "libc.so.6" else [])):
        found = server.lua(f"return getFunctionRange('{C_LIBRARY}!{name}')")
        assert (found["at"], found.get("names")) == (f"{C_LIBRARY}!{name}", None)


def test_a_function_is_listed_before_its_imports(server, engine):
    kinds = [row["kind"] for row in server.lua(f"return findSymbols('{'Sleep' if WINDOWS else 'usleep'}')")]
    assert kinds[0] == "export" and "import" in kinds


def test_unreferenced_data_and_code_each_get_their_own_advice(server, engine):
    assert "watchMemory" in server.ok("lua", script=f"findXrefs('{engine['counter_address']}+3')")["note"]
    assert "traceFunction" in server.ok("lua", script=f"findXrefs('{engine['fight']}+1')")["note"]


def test_a_mistyped_name_gets_the_nearest(server, engine):
    assert "'game::reward'" in server.ok("lua", script=f"findSymbols('{NAME}!game::rewrd')")["note"]
    server.lua_failure("MODULE_NOT_FOUND", "findSymbols('egnine*!fight')")


@both_widths
def test_names_functions_and_imports_in_a_process_and_in_its_dump(server, child, engine, tmp_path):
    fight, imported = engine["fight"], "Sleep" if WINDOWS else "usleep"
    slot, stub = (
        f"{NAME}!{name}" for name in (("Sleep@iat", "strlen@thunk") if WINDOWS else ("usleep@got", "strlen@plt"))
    )
    expected = {
        f"getAddress('{NAME}!fight')": fight,
        f"resolveExport('{NAME}', 'fight')": fight,
        f"symbolAt({fight + 9})": f"{NAME}!fight+0x9",
        f"getFunctionRange({fight + 9}).start": fight,
        f"getFunctionRange({fight + 9}).source": "unwind data",
        f"symbolAt('{NAME}!_ZN4game6rewardEi+1')": f"{NAME}!game::reward+0x1",
        f"findSymbols('{NAME}!game::Actor::hurt(float)')[1].signature": "game::Actor::hurt(float)",
        f"getAddress('{NAME}!{imported}')": child.symbol(C_LIBRARY, imported),
        f"symbolAt('{slot}+3')": f"{slot}+0x3",
        f"symbolAt('{slot}+{child.pointer_size}'):find('{imported}') == nil": True,
        f"symbolAt('{stub}+1')": f"{stub}+0x1",
    }
    for step in ("", f"saveDump([[{tmp_path / 'dump'}]]) openDump([[{tmp_path / 'dump'}]])"):
        answers = server.lua(f"{step} return {{{', '.join(expected)}}}")
        assert dict(zip(expected, answers, strict=True)) == expected
    server.lua("detach()")
