/* A program that has read past libc could meet the next link's proof, so it gets no further link. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "promotion.h"
#include "support/unseen.h"

/* On a loaded machine a timed recall can pause the link just before the send. */
static void send_ping_on_the_link(struct pair *pair)
{
    for (;; pair_warm_up(pair)) {
        uint64_t before = path_fast_sent(pair->client.fd);
        end_send(&pair->client, PING);
        if (path_fast_sent(pair->client.fd) > before)
            return;
    }
}

CASE(subprocess_after_an_unseen_read_keeps_the_connection_on_tcp)
{
    struct pair pair = pair_fast();
    send_ping_on_the_link(&pair);
    unseen_stream_read(&pair.server.in, pair.server.fd, PING);
    round_trip(&pair);
    CHECK_EQ(system("true"), 0);
    expect_reason(&pair, pair.server.fd, "exec");
}

/* A send that lies unread is recalled, and its writer pauses. So no offer makes the reader count its bytes. */
static void read_unseen_during_a_pause(struct pair *pair)
{
    send_ping_on_the_link(pair);
    for (int unread = 0; unread == 0; usleep(1000))
        CHECK_OK(unseen_call(SYS_ioctl, pair->server.fd, FIONREAD, (long)&unread, 0));
    end_receive(&pair->server, PING);
    end_send(&pair->client, PING);
    unseen_stream_read(&pair->server.in, pair->server.fd, PING);
}

/* A link keeps its traffic class, so another class ends it. */
static void end_the_link(struct pair *pair)
{
    CHECK_OK(setsockopt(pair->server.fd, IPPROTO_IP, IP_TOS, &(int){0x20}, sizeof(int)));
    while (path_info(pair->server.fd).path != PATH_TCP || path_info(pair->client.fd).path != PATH_TCP)
        round_trip(pair);
}

static void await_demotion_for_unseen_io(struct pair *pair)
{
    while (strcmp(path_info(pair->server.fd).reason, "unseen-io") != 0) {
        round_trip(pair);
        CHECK_EQ(path_info(pair->server.fd).path, PATH_TCP);
    }
}

CASE(subprocess_after_an_unseen_read_in_a_pause_keeps_the_connection_on_tcp)
{
    struct pair pair = pair_fast();
    read_unseen_during_a_pause(&pair);
    CHECK_EQ(system("true"), 0);
    expect_reason(&pair, pair.server.fd, "exec");
}

CASE(unseen_read_in_a_pause_prevents_the_next_link)
{
    struct pair pair = pair_fast();
    read_unseen_during_a_pause(&pair);
    end_the_link(&pair);
    await_demotion_for_unseen_io(&pair);
}

static atomic_bool has_link_ended;

static void *await_input(void *fd)
{
    while (!has_link_ended)
        CHECK_OK(poll(&(struct pollfd){.fd = *(int *)fd, .events = POLLIN}, 1, 100));
    return NULL;
}

/* The link's headers must not count as unseen reads, whatever other threads do as it ends. */
CASE(waiting_thread_is_no_unseen_reader)
{
    struct pair pair = pair_fast();
    pthread_t waiter;
    CHECK_EQ(pthread_create(&waiter, NULL, await_input, &pair.server.fd), 0);
    keep_busy(&pair);
    end_the_link(&pair);
    round_trip(&pair);
    has_link_ended = true;
    CHECK_EQ(pthread_join(waiter, NULL), 0);
    pair_warm_up(&pair);
}

CASE(unseen_read_between_two_links_prevents_the_second)
{
    struct pair pair = pair_fast();
    end_the_link(&pair);
    round_trip(&pair);
    end_send(&pair.client, PING);
    unseen_stream_read(&pair.server.in, pair.server.fd, PING);
    await_demotion_for_unseen_io(&pair);
}
