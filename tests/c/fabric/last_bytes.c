/* What a direct rsocket has accepted arrives, however its process ends without a close. */
#include "fabric.h"

enum { WRITES = 3000, LENGTH = 16 };

/* So many small writes are joined, which leaves the last ones with the library. */
static void check_last_bytes(void (*end_process)(void))
{
    struct address *address = shared_memory(sizeof *address);
    int ready[2];
    char byte;
    CHECK_OK(pipe(ready));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_EQ(read(ready[0], &byte, 1), 1);
        struct end end = {.fd = connect_to(address)};
        for (int count = 0; count < WRITES; count++)
            end_send(&end, LENGTH);
        CHECK_PATH(end.fd);
        end_process();
    }
    int listener = listener_open(address);
    CHECK_EQ(write(ready[1], "", 1), 1);
    struct end end = {.fd = CHECK_OK(accept(listener, NULL, NULL))};
    await_success(child);
    end_receive(&end, WRITES * LENGTH);
    CHECK(read(end.fd, &byte, 1) == 0 || errno == ECONNRESET);
}

static void exit_at_once(void)
{
    _exit(0);
}

static void become_true(void)
{
    CHECK_OK(execlp("true", "true", NULL));
}

TAGGED_CASE(bytes_arrive_after__exit, "last-bytes")
{
    check_last_bytes(exit_at_once);
}

TAGGED_CASE(bytes_arrive_after_exec, "last-bytes")
{
    check_last_bytes(become_true);
}
