/* A program without a loader. It prints its pid and the address of `twice`, then doubles each line's number. */
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

__attribute__((noipa)) long twice(long value) { return 2 * value; }

int main(void) {
    long value;
    prctl(PR_SET_PTRACER, getppid(), 0, 0, 0);
    printf("%x\n%lx\n", getpid(), (unsigned long)twice);
    while (!fflush(stdout) && scanf("%*s %*x %lx", &value) == 1) printf("%lx\n", twice(value));
}
