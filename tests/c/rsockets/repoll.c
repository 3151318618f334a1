#include "rsockets.h"

static void watch(int set, int operation, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.fd = fd};
    CHECK_OK(repoll_ctl(set, operation, fd, &event));
}

static void expect_only(int set, int fd, uint32_t events)
{
    struct epoll_event ready[4];
    CHECK_EQ(repoll_wait(set, ready, 4, -1), 1);
    CHECK_EQ(ready[0].data.fd, fd);
    CHECK_EQ(ready[0].events, events);
}

TAGGED_CASE(repoll_watches_rsockets_and_other_descriptors, "tcp rdma")
{
    struct pair pair = join(stream_rsocket(), stream_rsocket());
    int set = CHECK_OK(repoll_create(0)), fd = pair.server.fd, pipes[2];
    struct epoll_event event = {0};
    CHECK_OK(pipe(pipes));
    watch(set, EPOLL_CTL_ADD, fd, EPOLLIN);
    watch(set, EPOLL_CTL_ADD, pipes[0], EPOLLIN);
    CHECK_ERRNO(repoll_ctl(set, EPOLL_CTL_ADD, fd, &event), EEXIST);
    CHECK_EQ(repoll_wait(set, &event, 1, 10), 0);

    end_send(&pair.client, 100);
    expect_only(set, fd, EPOLLIN);
    expect_only(set, fd, EPOLLIN);
    end_receive(&pair.server, 100);
    watch(set, EPOLL_CTL_MOD, fd, EPOLLOUT);
    expect_only(set, fd, EPOLLOUT);

    watch(set, EPOLL_CTL_DEL, fd, 0);
    CHECK_EQ(write(pipes[1], "x", 1), 1);
    expect_only(set, pipes[0], EPOLLIN);
    CHECK_OK(rclose(set));
}
