/* SOL_RDMA, the kernel options that RDMA decides, and keepalive. */
#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

#include "rsockets.h"

TAGGED_CASE(sizes_are_rounded_inherited_and_fixed_by_the_connect, "tcp rdma")
{
    int listener = stream_rsocket(), client = stream_rsocket(), value = 1;
    set_option(listener, SOL_RDMA, RDMA_SQSIZE, 1);
    set_option(listener, SOL_RDMA, RDMA_RQSIZE, 100);
    set_option(listener, SOL_RDMA, RDMA_IOMAPSIZE, 700);
    set_option(client, SOL_RDMA, RDMA_SQSIZE, 1 << 20);
    CHECK_EQ(get_option(client, SOL_RDMA, RDMA_SQSIZE), 65534);
    set_option(client, SOL_RDMA, RDMA_SQSIZE, 200);
    CHECK_ERRNO(rsetsockopt(client, SOL_RDMA, 5, &value, sizeof value), ENOTSUP);
    CHECK_ERRNO(rsetsockopt(client, SOL_RDMA, RDMA_SQSIZE, &value, 1), EINVAL);

    struct pair pair = join(listener, client);
    CHECK_EQ(get_option(pair.server.fd, SOL_RDMA, RDMA_SQSIZE), 16);
    CHECK_EQ(get_option(pair.server.fd, SOL_RDMA, RDMA_RQSIZE), 100);
    CHECK_EQ(get_option(pair.server.fd, SOL_RDMA, RDMA_IOMAPSIZE), 512);
    CHECK_EQ(get_option(client, SOL_RDMA, RDMA_SQSIZE), 200);
    CHECK_ERRNO(rsetsockopt(client, SOL_RDMA, RDMA_SQSIZE, &value, sizeof value), EINVAL);
}

TAGGED_CASE(buffer_sizes_are_doubled_and_fixed_by_the_connect, "rdma")
{
    int listener = stream_rsocket(), client = stream_rsocket();
    set_option(listener, SOL_SOCKET, SO_RCVBUF, 500000);
    set_option(client, SOL_SOCKET, SO_SNDBUF, 100);
    struct pair pair = join(listener, client);
    set_option(client, SOL_SOCKET, SO_SNDBUF, 50000);
    CHECK_EQ(get_option(pair.server.fd, SOL_SOCKET, SO_RCVBUF), 1000000);
    CHECK_EQ(get_option(client, SOL_SOCKET, SO_SNDBUF), 4096);
    CHECK_EQ(get_option(client, SOL_SOCKET, SO_ERROR), 0);
}

TAGGED_CASE(the_route_names_the_path_and_its_mtu, "rdma")
{
    struct ibv_path_data paths[2];
    socklen_t length = sizeof paths, too_short = sizeof *paths - 1;
    int client = stream_rsocket();
    CHECK_ERRNO(rsetsockopt(client, SOL_RDMA, RDMA_ROUTE, paths, too_short), EINVAL);
    struct pair pair = join(stream_rsocket(), client);
    CHECK_OK(rgetsockopt(pair.server.fd, SOL_RDMA, RDMA_ROUTE, paths, &length));
    int mtu = get_option(pair.server.fd, IPPROTO_TCP, TCP_MAXSEG);
    if (length == 0) {
        /* iWARP has no paths. */
        CHECK_EQ(mtu, 2048);
        return;
    }
    CHECK_EQ(length, sizeof *paths);
    CHECK(paths->flags & IBV_PATH_FLAG_PRIMARY);
    CHECK_EQ(mtu, 128 << (paths->path.mtu & 0x3f));
    CHECK_ERRNO(rgetsockopt(pair.server.fd, SOL_RDMA, RDMA_ROUTE, paths + 1, &too_short), EINVAL);

    int next = stream_rsocket();
    CHECK_OK(rsetsockopt(next, SOL_RDMA, RDMA_ROUTE, paths, length));
    CHECK_OK(rgetsockopt(next, SOL_RDMA, RDMA_ROUTE, paths + 1, &length));
    CHECK(!memcmp(paths, paths + 1, length));
}

TAGGED_CASE(keepalives_leave_a_live_connection_alone, "rdma")
{
    int listener = stream_rsocket();
    set_option(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(listener, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    struct pair pair = join(listener, stream_rsocket());
    CHECK_EQ(get_option(pair.server.fd, IPPROTO_TCP, TCP_KEEPIDLE), 1);
    struct pollfd fds[] = {{pair.server.fd, POLLIN, 0}, {pair.client.fd, POLLIN, 0}};
    CHECK_EQ(rpoll(fds, 2, 2500), 0);
    signal_peer(pair.server.fd, pair.client.fd);
}

TAGGED_CASE(an_af_ib_socket_keeps_its_family_and_never_uses_tcp, "tcp")
{
    struct sockaddr_ib address = {.sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid_mask = -1}, bound;
    address.sib_sid = htobe64(RDMA_IB_IP_PS_TCP + 7471);
    socklen_t length = sizeof bound;
    int fd = CHECK_OK(rsocket(AF_IB, SOCK_STREAM, 0));
    CHECK_ERRNO(rbind(fd, (struct sockaddr *)&address, sizeof address - 1), EINVAL);
    CHECK_OK(rbind(fd, (struct sockaddr *)&address, sizeof address));
    CHECK_OK(rgetsockname(fd, (struct sockaddr *)&bound, &length));
    CHECK(length == sizeof address && bound.sib_family == AF_IB && bound.sib_sid == address.sib_sid);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_DOMAIN), AF_IB);
    struct address ip = test_address();
    CHECK_ERRNO(rconnect(fd, SOCKADDR(&ip), sizeof ip.storage), EAFNOSUPPORT);
}

/* Prints the sizes of a new socket from rsocket() and from socket(). */
ROLE(sizes)
{
    int fds[] = {stream_rsocket(), test_socket(0)};
    for (int index = 0; index < 2; index++) {
        for (int name = RDMA_SQSIZE; name <= RDMA_IOMAPSIZE; name++)
            printf("%d ", get_option(fds[index], SOL_RDMA, name));
        printf("%d %d\n", get_option(fds[index], SOL_SOCKET, SO_RCVBUF),
               get_option(fds[index], SOL_SOCKET, SO_SNDBUF));
    }
}

/* Prints why a new socket() is on TCP. */
ROLE(reason)
{
    puts(path_info(test_socket(0)).reason);
}

/* Accepts one connection on the given port, whose peer must then vanish. */
ROLE(keepalive)
{
    struct address address = test_address();
    ((struct sockaddr_in *)&address.storage)->sin_port = htons(atoi(arguments[0]));
    int listener = stream_rsocket();
    CHECK_OK(rbind(listener, SOCKADDR(&address), address.length));
    CHECK_OK(rlisten(listener, 1));
    int fd = CHECK_OK(raccept(listener, NULL, NULL));
    CHECK_PATH(fd);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 5);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    dprintf(STDOUT_FILENO, "accepted\n");
    char byte;
    CHECK_ERRNO(rrecv(fd, &byte, 1, 0), ETIMEDOUT);
}
