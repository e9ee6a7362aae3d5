import random

from tests.support.cpython import hook_exports

BUSIEST = ["PyObject_GetAttr", "PyObject_Vectorcall", "_PyEval_EvalFrameDefault", "PyObject_Malloc", "PyErr_Format"]


def test_a_sample_of_cpythons_exports(shared_server):
    tally = hook_exports(shared_server, lambda names: [sorted({*BUSIEST, *random.Random(4).sample(names, 150)})])
    assert len(tally.refusals) <= 0.02 * tally.functions, tally.refusals
    assert tally.tests > 50
    assert tally.called > 30
