#include <netdb.h>

#include "promotion.h"

struct address address_from(const char *host, const char *port)
{
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    CHECK_EQ(getaddrinfo(host, port, &hints, &found), 0);
    struct address address = {.length = found->ai_addrlen};
    memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return address;
}

void set_class(int fd)
{
    int class = setting_number("TEST_CLASS", 0);
    CHECK_OK(setsockopt(fd, IPPROTO_IP, IP_TOS, &class, sizeof class));
}

int listen_at(const struct address *address)
{
    int listener = CHECK_OK(socket(address->storage.ss_family, SOCK_STREAM, 0));
    set_class(listener);
    CHECK_OK(bind(listener, SOCKADDR(address), address->length));
    CHECK_OK(listen(listener, SOMAXCONN));
    setlinebuf(stdout);
    puts("listening");
    return listener;
}

struct end end_of(int fd, bool is_client)
{
    return (struct end){.fd = fd, .out.key = is_client, .in.key = !is_client};
}

void round_trip(struct pair *pair)
{
    end_send(&pair->client, PING);
    end_receive(&pair->server, PING);
    end_send(&pair->server, PING);
    end_receive(&pair->client, PING);
}

void keep_busy(struct pair *pair)
{
    for (int round = 0; round < 300; round++)
        round_trip(pair);
}

void expect_reason(struct pair *pair, int fd, const char *reason)
{
    keep_busy(pair);
    struct path_info info = path_info(fd);
    if (info.path != PATH_TCP || strcmp(info.reason, reason) != 0)
        FAIL("on path %u for the reason '%s', not '%s'", info.path, info.reason, reason);
}
