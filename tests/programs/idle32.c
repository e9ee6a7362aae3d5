/* A 32-bit process that needs no C library: it calls pause() for ever. */
void _start(void) {
    for (;;) __asm__ volatile("movl $29, %%eax; int $0x80" ::: "eax");
}
