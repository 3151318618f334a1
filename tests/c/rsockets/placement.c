/* riomap, riounmap and riowrite. The server maps and the client writes. */
#include "rsockets.h"

static struct pair pair_with_table(int entries)
{
    int client = stream_rsocket();
    set_option(client, SOL_RDMA, RDMA_IOMAPSIZE, entries);
    return join(stream_rsocket(), client);
}

TAGGED_CASE(placement_needs_rdma, "tcp")
{
    char buffer[8];
    struct pair pair = pair_with_table(1);
    CHECK_ERRNO(riomap(pair.server.fd, buffer, sizeof buffer, PROT_WRITE, 0, 0), ENOTSUP);
    CHECK_ERRNO(riounmap(pair.server.fd, buffer, sizeof buffer), ENOTSUP);
    CHECK_ERRNO(riowrite(pair.client.fd, buffer, sizeof buffer, 0, 0), ENOTSUP);
    pair_close(&pair);
    CHECK_ERRNO(riowrite(pair.client.fd, buffer, sizeof buffer, 0, 0), EBADF);
}

TAGGED_CASE(placement_crosses_adjacent_buffers_and_stops_at_a_gap, "rdma")
{
    char first[] = "....", second[] = "....";
    struct pair pair = pair_with_table(2);
    int reader = pair.server.fd, writer = pair.client.fd;
    CHECK_EQ(riomap(reader, second, 3, PROT_WRITE, 0, 104), 104);
    CHECK_EQ(riomap(reader, first, 4, PROT_WRITE, 0, 100), 100);
    signal_peer(reader, writer);
    CHECK_EQ(riowrite(writer, "abcdefgh", 8, 102, 0), 5);
    CHECK_EQ(riowrite(writer, "x", 1, 99, 0), 0);
    signal_peer(writer, reader);
    CHECK(!strcmp(first, "..ab") && !strcmp(second, "cde."));

    CHECK_OK(riounmap(reader, second, 3));
    signal_peer(reader, writer);
    CHECK_EQ(riowrite(writer, "ABCDEFGH", 8, 102, 0), 2);
    signal_peer(writer, reader);
    CHECK(!strcmp(first, "..AB") && !strcmp(second, "cde."));
}

TAGGED_CASE(placement_checks_its_arguments, "rdma")
{
    char buffer[8];
    struct pair pair = pair_with_table(1);
    int fd = pair.server.fd;
    CHECK_ERRNO(riomap(fd, buffer, 8, PROT_READ, 0, 0), EINVAL);
    CHECK_ERRNO(riomap(fd, buffer, 0, PROT_WRITE, 0, 0), EINVAL);
    CHECK_ERRNO(riomap(fd, NULL, 8, PROT_WRITE, 0, 0), EFAULT);
    CHECK_EQ(riomap(fd, buffer, 8, PROT_WRITE, 0, -1), (off_t)buffer);
    CHECK_ERRNO(riomap(fd, buffer, 4, PROT_WRITE, 0, 0), ENOMEM);
    CHECK_EQ(riomap(fd, buffer, 4, PROT_NONE, 0, 7), 7);
    CHECK_ERRNO(riounmap(fd, buffer, 5), EINVAL);
    CHECK_OK(riounmap(fd, buffer, 4));
    CHECK_OK(riounmap(fd, buffer, 8));
    CHECK_ERRNO(riounmap(fd, buffer, 8), EINVAL);
}

TAGGED_CASE(many_mappings_leave_the_window_intact, "rdma")
{
    int client = stream_rsocket(), cell;
    set_option(client, SOL_RDMA, RDMA_IOMAPSIZE, 1);
    set_option(client, SOL_RDMA, RDMA_RQSIZE, 16);
    int listener = stream_rsocket();
    /* So that some entries wrap around the end of the send ring. */
    set_option(listener, SOL_SOCKET, SO_SNDBUF, 2048);
    struct pair pair = join(listener, client);
    for (int round = 0; round < 300; round++) {
        CHECK_EQ(riomap(pair.server.fd, &cell, sizeof cell, PROT_WRITE, 0, round), round);
        signal_peer(pair.server.fd, client);
        CHECK_EQ(riowrite(client, &round, sizeof round, round, 0), sizeof round);
        signal_peer(client, pair.server.fd);
        CHECK_EQ(cell, round);
        CHECK_OK(riounmap(pair.server.fd, &cell, sizeof cell));
    }
}

TAGGED_CASE(placement_needs_neither_window_nor_calls_of_the_peer, "rdma")
{
    enum { SIZE = 3 << 20, FILLER = 1 << 16 };
    char *source = malloc(SIZE), *target = calloc(1, SIZE);
    for (int index = 0; index < SIZE; index++)
        source[index] = (char)(index % 251 + 1);
    struct pair pair = pair_with_table(1);
    CHECK_EQ(riomap(pair.server.fd, target, SIZE, PROT_WRITE, 0, 0), 0);
    signal_peer(pair.server.fd, pair.client.fd);
    int window = get_option(pair.server.fd, SOL_SOCKET, SO_RCVBUF);
    for (int sent = 0; sent < 131072 && sent < window; sent += FILLER)
        CHECK_EQ(rsend(pair.client.fd, source, FILLER, 0), FILLER);
    CHECK_ERRNO(rsend(pair.client.fd, source, FILLER, MSG_DONTWAIT), EAGAIN);
    CHECK_EQ(riowrite(pair.client.fd, source, SIZE, 0, 0), SIZE);
    while (!__atomic_load_n(&target[SIZE - 1], __ATOMIC_ACQUIRE))
        sched_yield();
    CHECK(!memcmp(source, target, SIZE));
}

TAGGED_CASE(a_mapped_buffer_survives_a_fork, "rdma")
{
    char *buffer = strdup("old");
    struct pair pair = pair_with_table(1);
    CHECK_EQ(riomap(pair.server.fd, buffer, 3, PROT_WRITE, 0, 0), 0);
    pid_t child = CHECK_OK(fork());
    if (!child)
        _exit(strcmp(buffer, "old") != 0);
    buffer[0] = 'n';
    await_success(child);
    signal_peer(pair.server.fd, pair.client.fd);
    CHECK_EQ(riowrite(pair.client.fd, "ew", 2, 1, 0), 2);
    signal_peer(pair.client.fd, pair.server.fd);
    CHECK(!strcmp(buffer, "new"));
}

TAGGED_CASE(placement_fails_once_the_peer_has_closed, "rdma")
{
    char buffer[1];
    struct pair pair = pair_with_table(1);
    CHECK_EQ(riomap(pair.server.fd, buffer, 1, PROT_WRITE, 0, 0), 0);
    CHECK_OK(rclose(pair.server.fd));
    CHECK_EQ(rrecv(pair.client.fd, buffer, 1, 0), 0);
    CHECK_ERRNO(riowrite(pair.client.fd, "x", 1, 0, 0), EPIPE);
}
