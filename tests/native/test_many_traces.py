"""A list of functions as one trace."""

from collections import Counter

from tests.support.child import PAGE
from tests.support.client import lua_list
from tests.support.crowd import crowd, object_functions
from tests.support.workloads import FIRST_ARGUMENT, events

ADDERS = "\n".join(f"align 16\nadd_{n}:\nnop\nmov eax, {n}\nadd rax, {FIRST_ARGUMENT}\nret" for n in (1, 2, 3))
LOOP = "align 16\nloop:\nnop\njmp loop"
TRACE_THE_OTHERS = """local id, problem = traceFunction(names)
    if not id then
      for i = #problem.refused, 1, -1 do table.remove(names, problem.refused[i].index) end
      id = traceFunction(names)
    end"""


def adders(work):
    labels = work.code(f"{ADDERS}\n{LOOP}")
    return [labels[name] for name in ("add_1", "add_2", "add_3", "loop")]


def start(server, functions, options="{}"):
    return server.lua(f"return traceFunction({lua_list(functions)}, {options})")


def test_the_calls_of_all_come_in_order_and_one_stop_restores_all(server, work, child):
    one, two, three, _ = adders(work)
    code = child.peek(one, 48)
    names = {function: f"0x{function:X}" for function in (one, two, three)}
    trace = start(server, names.values(), "{args = {'int32'}}")
    calls = [(two, 10), (one, 20), (three, 30), (two, 40)]
    results = [work.run(*call) for call in calls]
    assert results == [12, 21, 33, 42]
    expected = [(names[function], [value], result) for (function, value), result in zip(calls, results, strict=True)]
    assert [(row["name"], row["args"], row["result"]) for row in events(server, trace)] == expected
    assert server.lua(f"unhookFunction({one}) return readEvents({trace}).active") is True
    assert server.lua(f"stopEvents({trace}) return {{readEvents({trace}).active, #listHooks()}}") == [False, 0]
    assert child.peek(one, 48) == code


def test_a_refusal_leaves_all_untouched_and_each_has_its_cause(server, work, child):
    one, two, three, loop = adders(work)
    server.lua(f"traceFunction({three})")
    code = child.peek(one, 64)
    causes = {
        hex(loop): "UNSAFE_PATCH",
        "no_such_module!function": "MODULE_NOT_FOUND",
        hex(one): "ALREADY_HOOKED",  # twice in the list
        hex(one + 1): "ALREADY_HOOKED",  # inside another's patch
        hex(three): "ALREADY_HOOKED",
        hex(one + PAGE): "INVALID_ADDRESS",
    }
    error = server.lua_failure("UNSAFE_PATCH", f"traceFunction({lua_list([one, *causes, two])})")
    assert [(row["index"], (row["name"], row["error"])) for row in error["refused"]] == [*enumerate(causes.items(), 2)]
    assert "6 of the 8" in error["detail"]
    for bad in ("{}", f"{{{loop}, nil, {loop}}}", "{{}}", "{a = 1}"):
        server.lua_failure("INVALID_ARGUMENT", f"traceFunction({bad})")
    assert (server.lua("return #listHooks()"), child.peek(one, 64)) == (1, code)


def test_conditions_counts_and_stacks_are_for_each_function(server, work):
    one, two, _, _ = map(hex, adders(work))
    trace = start(server, [one, two], "{where = {arg = 1, min = 5}, count_by = 1}")
    for function, value in [(one, 7), (two, 7), (two, 7), (one, 8), (one, 8), (one, 1), (two, 1)]:
        work.run(int(function, 16), value)
    server.lua(f"unhookFunction({one})")  # which must leave the table of counts to the other
    work.run(int(two, 16), 7)
    first, rest = server.lua(f"stopEvents({trace}) return readEvents({trace}, 2), readEvents({trace})")
    assert (first["pending"], first["rejected"]) == (1, 2)
    rows = [(row["name"], row["key"], row["count"]) for row in first["rows"] + rest["rows"]]
    assert rows == [(two, 7, 3), (one, 8, 2), (one, 7, 1)]
    outer, inner = hex(work["time_mix_framed"]), hex(work["mix_framed"])
    trace = start(server, [inner, outer], "{stack = 2}")
    work.run("time_mix_framed", 1)
    outer_row, inner_row = events(server, trace)
    assert (outer_row["name"], inner_row["name"]) == (outer, inner)
    assert "time_mix_framed" in inner_row["stack"][0]
    assert inner_row["stack"][1] == outer_row["stack"][0]


def test_texts_of_all_lengths_stay_with_their_rows_among_calls_without_results(server, work):
    echo = f"nop\nnop\nmov rax, {FIRST_ARGUMENT}\nret"
    labels = work.code(f"echo:\n{echo}\nalign 16\nentry_only:\nmov rax, [rsp]\n{echo}")
    options = "{args = {'cstring', 'int8', 'cstring'}, ret = 'cstring', max_text = 9}"
    trace = start(server, [labels["echo"], labels["entry_only"]], options)
    calls = [("echo", "", "b" * 8), ("entry_only", "a" * 7, ""), ("echo", "a" * 10, "b"), ("echo", "a" * 8, "b" * 12)]
    for function, first, third in calls:
        server.lua(f"callFunction({labels[function]}, {{args = {{'{first}', 0, '{third}'}}}})")
    rows = server.lua(f"return readEvents({trace}).rows")
    assert [row["args"] for row in rows] == [[first[:9], 0, third[:9]] for _, first, third in calls]
    assert [row.get("result") for row in rows] == ["", None, "a" * 9, "a" * 8]
    cut = [[problem.removesuffix(" is longer than max_text") for problem in row.get("incomplete", ())] for row in rows]
    assert cut == [[], [], ["argument 1", "the result"], ["argument 3"]]


def test_a_busy_cpython_with_many_threads_works_as_before(server):
    with crowd(30) as program:
        digest = program.work(stays_busy=True)
        server.ok("attach", pid=program.pid)
        trace = server.lua(f"local names = {lua_list(object_functions()[:60])} {TRACE_THE_OTHERS} return id")
        assert (server.lua("return #listHooks()") > 57, program.work()) == (True, digest)
        rows = server.lua(f"stopEvents({trace}) return readEvents({trace}, 50).rows")
        assert len(Counter(row["name"] for row in rows)) > 1
        assert (server.lua("return #listHooks()"), program.work()) == (0, digest)
