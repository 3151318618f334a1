/* The library's descriptors and memory take nothing from what the program can do. */
#include <sys/select.h>

#include "undisturbed.h"

enum { MANY_DESCRIPTORS = 16384, MIB = 1 << 20, SOME_USER = 54321 };

static void open_up_to(int last)
{
    /* The first fills the gap that a listener has left. */
    CHECK_OK(dup(0));
    for (int expected = CHECK_OK(dup(0)) + 1; expected <= last; expected++)
        CHECK_EQ(open("/dev/null", O_RDONLY), expected);
}

/* The set ends where memory ends, so that the kernel fails if it reads on. */
static void check_select_with_the_limit(struct pair *pair)
{
    long page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_OK(mprotect(pages + page, page, PROT_NONE));
    fd_set *set = (fd_set *)(pages + page) - 1;
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        end_send(&pair->client, 1);
        FD_SET(pair->server.fd, set);
        CHECK_EQ(select(getdtablesize(), set, NULL, NULL, NULL), 1);
        end_receive(&pair->server, 1);
        FD_ZERO(set);
        CHECK_EQ(pselect(getdtablesize(), set, NULL, NULL, &(struct timespec){0}, NULL), 0);
    }
    CHECK_CARRIED(pair->server.fd, 0, 1);
}

TAGGED_CASE(select_with_the_limit_beside_many_files, "root")
{
    closefrom(3);
    set_limit(RLIMIT_NOFILE, MANY_DESCRIPTORS);
    for (int files = 600; files <= 1000; files += 200) {
        pid_t child = CHECK_OK(fork());
        if (child == 0) {
            open_up_to(files);
            struct pair pair = pair_fast();
            check_select_with_the_limit(&pair);
            exit(0);
        }
        await_success(child);
    }
}

TAGGED_CASE(program_gets_every_number_that_fits_an_fd_set, "root")
{
    closefrom(3);
    set_limit(RLIMIT_NOFILE, MANY_DESCRIPTORS);
    struct pair pair = pair_fast();
    open_up_to(FD_SETSIZE - 1);
    check_select_with_the_limit(&pair);

    /* A number of the program's own makes the kernel read on. */
    static unsigned long large_set[MANY_DESCRIPTORS / 64];
    CHECK_OK(unseen_call(SYS_dup3, pair.client.fd, 1500, 0, 0));
    large_set[1500 / 64] = 1ul << 1500 % 64;
    CHECK_EQ(select(getdtablesize(), NULL, (fd_set *)large_set, NULL, &(struct timeval){0}), 1);
}

static void become_limited(void)
{
    set_limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK_OK(setuid(SOME_USER));
}

static void check_room_is_left(void)
{
    for (int i = 0; i < 8; i++) {
        struct pair pair = pair_connect();
        pair_exchange(&pair, BUSY_ROUNDS, MESSAGE);
        check_tcp_reason(pair.client.fd, "locked-memory");
    }
    void *volatile block = malloc(4 * MIB);
    CHECK(block);
}

TAGGED_CASE(mlockall_before_the_first_socket, "root")
{
    become_limited();
    CHECK_OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    check_room_is_left();
}

TAGGED_CASE(mlockall_beside_fast_connections, "root")
{
    struct pair pairs[8];
    become_limited();
    for (size_t i = 0; i < COUNT(pairs); i++)
        pairs[i] = pair_fast();
    pair_leave_unread(&pairs[0], MESSAGE);
    CHECK_OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    /* The kernel refuses to discard pages that are locked. */
    CHECK_ERRNO(madvise((void *)((uintptr_t)pairs & ~0xfffful), 1, MADV_DONTNEED), EINVAL);
    check_room_is_left();
    pair_drain(&pairs[0]);
}

TAGGED_CASE(mlockall_before_privileges_are_dropped, "root")
{
    CHECK_OK(mlockall(MCL_CURRENT | MCL_FUTURE));
    pair_fast();
    become_limited();
    check_room_is_left();
}

CASE(lanes_leave_the_address_space_to_the_program)
{
    set_limit(RLIMIT_AS, 64 * MIB);
    for (int i = 0; i < 30; i++) {
        struct pair pair = pair_connect();
        pair_exchange(&pair, BUSY_ROUNDS, MESSAGE);
    }
    void *volatile block = malloc(48 * MIB);
    CHECK(block);
}
