import sys
import time

import frida

_AGENT = """
const count = Memory.alloc(8)
const callbacks = new CModule(`
    #include <gum/guminterceptor.h>
    extern volatile guint64 count;
    void onEnter(GumInvocationContext *call) { count += gum_invocation_context_get_nth_argument(call, 1) != NULL; }
    void onLeave(GumInvocationContext *call) { gum_invocation_context_get_return_value(call); }`, {count})
rpc.exports = {
    hook(address) { Interceptor.attach(ptr(address), callbacks) },
    count: () => count.readU64().toNumber(),
    scan: (patterns, start, size) =>
        patterns.map(pattern => Memory.scanSync(ptr(start), size, pattern).map(hit => Number(hit.address))),
}"""

script = frida.attach(int(sys.argv[1])).create_script(_AGENT)
script.load()
hook, count = script.exports_sync.hook, script.exports_sync.count


def scan(patterns: list[str], start: int, size: int) -> tuple[float, list[list[int]]]:
    started = time.perf_counter()
    found = script.exports_sync.scan(patterns, hex(start), size)
    return time.perf_counter() - started, found
