"""Against objdump, on code that we did not write."""

import pytest

from tests.support.child import TARGET, WINDOWS, Child, built_for
from tests.support.client import lua_list
from tests.support.foreign_code import ForeignCode


@pytest.fixture(scope="module", params=[64] if WINDOWS else [64, 32])  # no 32-bit CPython is at hand
def foreign(shared_server, request):
    with Child(built_for(request.param, TARGET), bits=request.param) as child:
        yield ForeignCode(shared_server, child)


def results(server, script):
    reply = server.ok("lua", script=script)
    assert not {"warnings", "truncated"} & reply.keys(), reply
    return reply["results"]["return"]


def test_the_same_functions_and_instruction_boundaries(shared_server, foreign):
    for function in foreign.functions:
        start, theirs = function["start"], function["instructions"]
        # A switch's table at the end of a function is no code, and the two differ on what is invalid.
        offsets = [at for at, _ in theirs[: next((n for n, row in enumerate(theirs) if "(bad)" in row[1]), None)]][
            :3000
        ]
        script = f"""local offsets, range = {{}}, getFunctionRange(base + {start})
            for i, row in ipairs(disassemble(base + {start}, {len(offsets)})) do offsets[i] = row.address - base end
            return {{offsets, range.start - base, range.start + range.size - base}}"""
        ours, first, end = results(shared_server, foreign.prelude + script)
        assert ours == offsets
        assert first <= start < function["end"] <= end


def test_the_same_references(shared_server, foreign):
    total = found = 0
    for goal, references in foreign.references:
        script = f"""rows = {{}}
            for _, row in ipairs(findXrefs(base + {goal}, {{modules = only, limit = 99999}})) do
              if not row.via then rows[#rows + 1] = (row.address - base) .. row.kind:sub(1, 1) end
            end
            return table.concat(rows, " ", 1, math.min(#rows, 4000))"""
        ours = set(results(shared_server, foreign.prelude + script).split())
        if len(ours) == 4000:
            ours.update(results(shared_server, "return table.concat(rows, ' ', 4001)").split())
        theirs = {f"{at}{kind[0]}" for at, kind in references}
        assert ours <= theirs, goal
        total, found = total + len(theirs), found + len(ours)
    assert found >= 0.99 * total > 500


def test_references_are_named_as_each_would_be_alone(shared_server, foreign):
    busiest, references = foreign.references[-1]
    script = f"""local wrong, rows = {{}}, findXrefs(base + {busiest}, {{modules = only, limit = 99999}})
        for _, row in ipairs(rows) do
          local alone = disassemble(row.address, 1)[1]
          if row.at ~= alone.at or row.text ~= alone.text then wrong[#wrong + 1] = row.at end
        end
        return {{wrong, #rows >= {len(references)} * 0.99}}"""
    assert results(shared_server, foreign.prelude + script) == [[], True]


def test_each_signature_matches_once_at_its_place(shared_server, foreign):
    script = f"""local wrong, options = {{}}, {{scope = {{kind = "modules", names = only}}}}
        for _, start in ipairs({lua_list(row["start"] for row in foreign.functions)}) do
          local shortest = makeSignature(base + start, {{min_length = 1}})
          for _, signature in ipairs({{shortest, makeSignature(base + start)}}) do
            local hits = AOBScan(signature.pattern, options)
            if #hits ~= 1 or hits[1] + signature.offset ~= base + start then wrong[#wrong + 1] = start end
          end
          local shorter = shortest.pattern:gsub("[ ?]*%x%x$", "")
          if #shorter > 3 * shortest.offset and #AOBScan(shorter, options) < 2 then
            wrong[#wrong + 1] = shorter
          end
        end
        return wrong"""
    assert results(shared_server, foreign.prelude + script) == []


def test_every_printed_name_leads_back_to_its_address(shared_server, foreign):
    script = f"""local wrong, rows = {{}}, findSymbols("{foreign.name}!*", 100000)
        for _, row in ipairs(rows) do
          if getAddress(row.at) ~= row.address or getAddress(symbolAt(row.address)) ~= row.address then
            wrong[#wrong + 1] = row.at
          end
        end
        return {{wrong, #rows > 1000}}"""
    assert results(shared_server, script) == [[], True]
