import pytest

from memscope_mcp.formats.demangle import demangle, itanium_class, msvc_class


@pytest.mark.parametrize(
    ("symbol", "name", "with_parameters"),
    [
        ("_ZN4Game6Player4hurtEi", "Game::Player::hurt", "Game::Player::hurt(int)"),
        ("_ZNK1A3getEv", "A::get", "A::get() const"),
        ("_Z1fIiEvT_", "f<int>", "f<int>(int)"),
        ("_ZN3fooC1Ev.cold", "foo::foo.cold", "foo::foo().cold"),
        ("_ZN12_GLOBAL__N_11fEPFviE", "(anonymous namespace)::f", "(anonymous namespace)::f(void (*)(int))"),
        ("_ZN1AclEi", "A::operator()", "A::operator()(int)"),
        ("_ZN1AltERKS_", "A::operator<", "A::operator<(A const&)"),
        ("_Znwm", "operator new", "operator new(unsigned long)"),
        ("_ZZNK1A1fEvE1x", "A::f() const::x", "A::f() const::x"),
        ("_ZTV1A", "vtable for A", "vtable for A"),
        ("?hurt@Player@Game@@QEAAXH@Z", "Game::Player::hurt", "Game::Player::hurt(int)"),
        ("?name@A@@2PEBDEB", "A::name", "A::name"),
        ("??_7Player@@6B@", "Player::`vftable'", "Player::`vftable'"),
        ("??$f@VA@@@@YAXXZ", "f<class A>", "f<class A>(void)"),
    ],
)
def test_names(symbol, name, with_parameters):
    assert demangle(symbol)[:2] == (name, with_parameters)


@pytest.mark.parametrize("symbol", ["main", "i", "_Z", "?", "_Zx\0", "_Z1f" + "P" * 100_000 + "i"], ids=range(6))
def test_what_is_not_mangled_stays_as_it_is(symbol):
    assert demangle(symbol) is None


def test_classes():
    assert [itanium_class("N4game4BossE"), msvc_class(".?AV?$Box@UItem@@@game@@")] == ["game::Boss", "game::Box<Item>"]
    assert [itanium_class(""), msvc_class(".H"), msvc_class(".?AVcut")] == [None] * 3
