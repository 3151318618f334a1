/* A wait must not mix a socket's events with those of another file that has taken its number. */
#include "epoll_set.h"

/* Moves the socket to another number, and puts the read end of a hung-up pipe at the old one. */
static int give_number_to_a_pipe(struct end *end)
{
    int number = end->fd, ends[2];
    end->fd = CHECK_OK(dup(number));
    CHECK_OK(pipe(ends));
    CHECK_OK(dup2(ends[0], number));
    CHECK_OK(close(ends[0]));
    CHECK_OK(close(ends[1]));
    return number;
}

static void expect_only_the_sockets_events(uint32_t events)
{
    struct pair pair = pair_fast();
    int set = set_with(pair.server.fd, events);
    for (int round = 0; round < 20; round++) {
        deliver(&pair.client, &pair.server, 1);
        AWAIT_EVENT(set, pair.server.fd, EPOLLIN);
        end_receive(&pair.server, 1);
    }
    int number = give_number_to_a_pipe(&pair.server);
    /* After a fork and after the peer's shutdown, the library asks the kernel about the socket. */
    for (int round = 0; round < 6; round++) {
        deliver(&pair.client, &pair.server, 1);
        if (round == 2)
            await_success(IN_CHILD());
        if (round == 5)
            CHECK_OK(shutdown(pair.client.fd, SHUT_WR));
        AWAIT_EVENT(set, number, EPOLLIN);
        end_receive(&pair.server, 1);
    }
    CHECK_CARRIED(pair.server.fd, 0, 20);
    expect_end_of_file(pair.server.fd);
}

REGRESSION(edge_triggered_entry_ignores_the_file_that_took_its_number)
{
    expect_only_the_sockets_events(EPOLLIN | EPOLLET);
}

REGRESSION(level_triggered_entry_ignores_the_file_that_took_its_number)
{
    expect_only_the_sockets_events(EPOLLIN);
}

static void replace_and_send(void *pointer)
{
    struct pair *pair = pointer;
    give_number_to_a_pipe(&pair->server);
    end_send(&pair->client, 1);
}

/* Linux looks the numbers of a poll up again whenever it wakes. */
REGRESSION(poll_reports_the_file_that_has_the_number_when_it_wakes)
{
    struct pair pair = pair_fast();
    int number = pair.server.fd;
    pthread_t thread = once_asleep(replace_and_send, &pair);
    CHECK_EQ(poll_one(number, POLLIN, LONG_WAIT_MS), POLLHUP);
    join(thread);
    finish_on_any_path(&pair);
}

struct closing {
    int number;
    struct end *sender;
};

static void close_and_send(void *pointer)
{
    struct closing *closing = pointer;
    CHECK_OK(close(closing->number));
    end_send(closing->sender, 1);
}

/* Only a descriptor that is closed when the call begins makes it fail. */
static void expect_select_to_outlast_a_close(struct pair *pair, int number)
{
    fd_set asked, readable;
    int count = MAX(number, pair->server.fd) + 1;
    FD_ZERO(&asked);
    FD_SET(number, &asked);
    FD_SET(pair->server.fd, &asked);
    readable = asked;
    pthread_t thread = once_asleep(close_and_send, &(struct closing){number, &pair->client});
    CHECK_LT(0, select(count, &readable, NULL, NULL, NULL));
    join(thread);
    end_receive(&pair->server, 1);
    CHECK_EQ(select(count, &asked, NULL, NULL, NULL), -1);
    CHECK_EQ(errno, EBADF);
    finish_on_any_path(pair);
}

REGRESSION(select_outlasts_the_close_of_another_file)
{
    struct pair pair = pair_fast();
    expect_select_to_outlast_a_close(&pair, CHECK_OK(epoll_create1(0)));
}

REGRESSION(select_outlasts_the_close_of_a_socket)
{
    struct pair pair = pair_fast();
    expect_select_to_outlast_a_close(&pair, CHECK_OK(dup(pair.server.fd)));
}
