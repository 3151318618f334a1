/* The cycle counter, and the times that TCP_INFO reports. */
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/prctl.h>

#include "undisturbed.h"

#ifdef __x86_64__
/* From here on, libc's clock would raise SIGSEGV. */
static void exchange_without_a_clock(struct pair *pair)
{
    uint64_t before = path_fast_sent(pair->client.fd);
    pair_exchange(pair, 10 * BUSY_ROUNDS, MESSAGE);
    CHECK_EQ(poll(&(struct pollfd){pair->client.fd, POLLIN, 0}, 1, 300), 0);
    CHECK_CARRIED(pair->client.fd, before + MESSAGE, 0);
    _exit(0);
}

CASE(cycle_counter_is_forbidden_on_a_fast_connection)
{
    struct pair pair = pair_fast();
    CHECK_OK(prctl(PR_SET_TSC, PR_TSC_SIGSEGV));
    exchange_without_a_clock(&pair);
}

CASE(cycle_counter_is_forbidden_past_libc_before_the_first_socket)
{
    CHECK_OK(unseen_call(SYS_prctl, PR_SET_TSC, PR_TSC_SIGSEGV, 0, 0));
    struct pair pair = pair_connect();
    exchange_without_a_clock(&pair);
}
#endif

static struct tcp_info info_of(int fd)
{
    struct tcp_info info;
    CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info;
}

static void check_byte_counts(const struct pair *pair)
{
    CHECK_EQ(info_of(pair->server.fd).tcpi_bytes_received, pair->client.out.offset);
    CHECK_EQ(info_of(pair->client.fd).tcpi_bytes_received, pair->server.out.offset);
    struct tcp_info info = info_of(pair->server.fd);
    CHECK_EQ(info.tcpi_bytes_sent - info.tcpi_bytes_retrans, pair->server.out.offset);
}

TAGGED_CASE(tcp_info_counts_every_byte_once, "tcp-info")
{
    struct pair pair = pair_fast();
    pair_exchange(&pair, BUSY_ROUNDS, MESSAGE);
    check_byte_counts(&pair);
    /* The last acknowledgement may be delayed, and the SYN counts as a byte. */
    CHECK_GT(info_of(pair.client.fd).tcpi_bytes_acked + MESSAGE, pair.client.out.offset);
    CHECK_LE(info_of(pair.client.fd).tcpi_bytes_acked, 1 + pair.client.out.offset);
    pair_leave_unread(&pair, MESSAGE);
    check_byte_counts(&pair);
    /* Unread bytes move into the kernel. */
    CHECK(fdopen(pair.server.fd, "r"));
    pair_drain(&pair);
    check_byte_counts(&pair);
}
