/* Both ends need the client's sequence number, which one that never writes cannot get from a probe. */
#include <netinet/tcp.h>

#include "promotion.h"

static void send_one_way(struct end *from, struct end *to)
{
    end_send(from, PING);
    end_receive(to, PING);
}

static void await_link(struct end *from, struct end *to)
{
    while (path_fast_received(to->fd) == 0)
        send_one_way(from, to);
    CHECK_PATH(to->fd);
}

static int saves_syn(int fd)
{
    int value;
    CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_SAVE_SYN, &value, &(socklen_t){sizeof value}));
    return value;
}

static socklen_t take_saved_syn(int fd)
{
    char headers[256];
    socklen_t length = sizeof headers;
    CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_SAVED_SYN, headers, &length));
    return length;
}

CASE(server_that_never_writes_is_promoted_and_sees_no_saved_syn)
{
    struct address address;
    int listener = listener_open(&address), client = connect_to(&address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    CHECK_EQ(saves_syn(listener) + saves_syn(pair.server.fd), 0);
    CHECK_EQ(take_saved_syn(pair.server.fd), 0);
    await_link(&pair.client, &pair.server);
}

CASE(server_that_saves_syns_itself_keeps_them)
{
    struct address address;
    int listener = listener_open(&address);
    CHECK_OK(setsockopt(listener, IPPROTO_TCP, TCP_SAVE_SYN, &(int){1}, sizeof(int)));
    int client = connect_to(&address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
    CHECK_EQ(saves_syn(listener), 1);
    CHECK_GE(take_saved_syn(pair.server.fd), 40);
}

CASE(client_stays_on_tcp_until_it_has_written)
{
    struct pair pair = pair_connect();
    while (strcmp(path_info(pair.client.fd).reason, "no-proof") != 0)
        send_one_way(&pair.server, &pair.client);
    CHECK_EQ(path_fast_received(pair.client.fd), 0);
    send_one_way(&pair.client, &pair.server);
    await_link(&pair.server, &pair.client);
}

/* A process stops probing its first sends after 64 connections in a row that have not needed it. */
CASE(downloads_among_short_connections_are_promoted)
{
    for (int connection = 0; connection <= 80; connection++) {
        struct pair pair = pair_connect();
        send_one_way(&pair.client, &pair.server);
        if (connection % 40 == 0)
            await_link(&pair.server, &pair.client);
        pair_close(&pair);
    }
}
