"""A plugin's sources of names and instances, through the functions of the core."""

import pytest

from tests.support.child import C_FUNCTION, C_LIBRARY, Child
from tests.support.client import Server

PLUGIN = """
from memscope_mcp.plugins import PluginBase
from memscope_mcp.plugins.runtime import InstanceSource, NamedCode, NameSource, Span


class Names(NameSource):
    def __init__(self, start):
        self.code = NamedCode("Unit::Move", start, 16)

    def address_of(self, name):
        return {self.code.name: self.code.start}[name]

    def code_at(self, address):
        return self.code if 0 <= address - self.code.start < self.code.size else None

    def matching(self, glob):
        yield self.code


class Instances(InstanceSource):
    def __init__(self, start):
        self.start = start

    def first_words(self, fits, *, derived):
        return {0x1234560: "Army.Unit"} if fits("Army.Unit") else None

    def places(self):
        return [Span(self.start, self.start + 4096)]

    def live(self, hits):
        return [hit for hit in hits.tolist() if hit != self.start + 0x100]


class Faulty(NameSource):
    def code_at(self, address):
        raise ValueError("broken")


class Toy(PluginBase):
    name = "toy"
    description = instructions = "A runtime that turns up late"

    def register(self, ctx):
        def load(label, start):
            ctx.session.add_names("faulty", Faulty())
            ctx.session.add_names(label, Names(start))
            ctx.session.add_instances(label, Instances(start))

        return {"loadToy": load}
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "plugins").mkdir()
    (home / "plugins" / "toy.py").write_text(PLUGIN)
    with Server(home) as server, Child() as child:
        start = child.place(b"\x90" * 16)
        for offset in (0x80, 0x100, 0x180):
            child.poke(start + offset, (0x1234560).to_bytes(8, "little"))
        server.ok("attach", pid=child.pid)
        server.lua(f"loadToy('toy', {start})")
        yield server, start


def test_names_serve_addresses_and_places(toy):
    server, start = toy
    assert server.lua("return getAddress('toy!Unit::Move+2')") == start + 2
    assert server.lua(f"return disassemble({start + 1}, 1)[1].at") == "toy!Unit::Move+0x1"
    assert server.lua(f"return getFunctionRange({start + 3})")["size"] == 16
    assert [row["at"] for row in server.lua("return findSymbols('toy!*move')")] == ["toy!Unit::Move"]
    assert not server.lua("return findSymbols('toy!*jump')")


def test_instances_are_the_hits_that_live(toy):
    server, start = toy
    for name in ("Unit", "toy!Army.U*"):
        rows = server.lua(f"return findInstances('{name}').sample")
        assert [(row["address"] - start, row["class"]) for row in rows] == [(0x80, "Army.Unit"), (0x180, "Army.Unit")]
    server.lua_failure("NOT_FOUND", "findInstances('toy!nit')")


def test_a_fault_fails_only_what_needed_the_source(toy):
    server, start = toy
    assert "KeyError" in server.fails("INVALID_ADDRESS", "read", address="toy!Unknown", type_name="int32")["detail"]
    reply = server.ok("lua", script=f"return symbolAt({start}), symbolAt({start + 16})")
    assert reply["results"]["return"] == ["toy!Unit::Move", f"0x{start + 16:X}"]
    assert "ValueError: broken" in reply["note"]


def test_a_module_keeps_its_symbols_beside_a_source_of_its_name(toy):
    server, start = toy
    label = C_LIBRARY.partition(".")[0]
    own = server.lua(f"return getAddress('{label}!{C_FUNCTION}')")
    server.lua(f"loadToy('{label}', {start})")
    assert server.lua(f"return getAddress('{label}!{C_FUNCTION}'), getAddress('{label}!Unit::Move')") == [own, start]
