/* After a quick ping-pong, a receiver polls a last message and at once ends as argv[1] says: _exit, execv or execl. */
#include "peers.h"

int main(int argc, char **argv)
{
    enum { RUNS = 10, SENDS = 101 };
    open_device();
    for (int run = 1; run <= RUNS; run++) {
        fork_peer();
        if (!child)
            open_device();
        struct end end = joined(with_qp(new_end(2 * SENDS, PAGE, NULL), IBV_QPT_RC, SENDS), 17);
        ping_pong(&end, run, SENDS, spin);
        if (!child && !strcmp(argv[1], "execv"))
            execv("/bin/true", argv);
        /* Some of these arguments are passed on the stack. */
        if (!child && !strcmp(argv[1], "execl"))
            execl("/bin/sh", "sh", "-c", "test $0$1$2$3$4$5$6 = abcdefg", "a", "b", "c", "d", "e", "f", "g", (char *)NULL);
        if (!child)
            _exit(!!strcmp(argv[1], "_exit"));
        reap_children();
        CHECK(!close(control) && !ibv_destroy_qp(end.qp));
    }
    return 0;
}
