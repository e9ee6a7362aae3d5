// Waits below functions that have lost their arguments, of which the callers still know some.
#include <stdio.h>

#define OWN_FRAME __attribute__((noipa))

volatile int sink;
int again(int left);

OWN_FRAME int wait_for_line(void) {
    puts("ready");
    fflush(stdout);
    return getchar() + 1;
}

OWN_FRAME int bounce(int left) { return again(left); }

// Its caller passes 2, and tail calls enter it again with 1 and 0.
OWN_FRAME int again(int left) {
    if (left) return bounce(left - 1);
    return wait_for_line() + 1;
}

OWN_FRAME int jumped_to(int changed) { sink = changed; return again(2) + 1; }
OWN_FRAME int jumping(int first) { return jumped_to(first + 1); }
OWN_FRAME int handed_on(int same, int constant) { sink = same + constant; return jumping(30) + 1; }

OWN_FRAME int outer(int given) {
    if (sink) return wait_for_line();  // a tail call that cannot lead back
    return handed_on(given, 7) + 1;
}

int main(void) {
    int kept = sink + 41;
    sink = outer(kept);
    return kept;
}
