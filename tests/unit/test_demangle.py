import numpy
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


def test_a_name_that_doubles_with_each_few_letters_stays_mangled():
    def doubling(depth):
        numbers = ["", *(numpy.base_repr(index, 36) for index in range(2 * depth))]
        return (
            "_Z1f" + "PFv" * depth + "ii" + "".join(f"ES{numbers[2 * level + 1]}_" for level in range(depth - 1)) + "E"
        )

    assert demangle(doubling(3)).with_parameters.count("int") == 8
    assert [demangle(doubling(depth)) for depth in (14, 60)] == [None, None]


def test_classes():
    assert [itanium_class("N4game4BossE"), msvc_class(".?AV?$Box@UItem@@@game@@")] == ["game::Boss", "game::Box<Item>"]
    assert [itanium_class(""), msvc_class(".H"), msvc_class(".?AVcut")] == [None] * 3
