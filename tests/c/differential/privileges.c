/* Giving up privileges. These cases need root. */
#include "fixture.h"

#define ROOT_CASE(name) TAGGED_CASE(name, "on-request root")

enum { NOBODY = 65534 };

static void become_nobody(void)
{
    CHECK_OK(setgid(NOBODY));
    CHECK_OK(setuid(NOBODY));
}

/* The folder is removed first, so the new root is empty and nothing is left behind. */
static void enter_empty_root(void)
{
    char folder[] = "/tmp/rsrs-root-XXXXXX";
    CHECK(mkdtemp(folder));
    CHECK_OK(chdir(folder));
    CHECK_OK(rmdir(folder));
    CHECK_OK(chroot("."));
}

static void check_old_and_new_connections(void (*change)(void))
{
    struct pair before = pair_with_unread();
    change();
    finish_fast(&before);
    struct pair after = pair_with_unread();
    finish_fast(&after);
}

ROOT_CASE(connections_are_fast_across_setuid)
{
    check_old_and_new_connections(become_nobody);
}

ROOT_CASE(connections_are_fast_across_chroot)
{
    check_old_and_new_connections(enter_empty_root);
}

/* The sockets belong to root and the process does not, so the ends cannot vouch for each other. */
ROOT_CASE(cold_connection_works_after_setuid)
{
    struct pair pair = pair_connect();
    become_nobody();
    ping_pong(&pair, BUSY_ROUNDS);
    finish_on_any_path(&pair);
}
