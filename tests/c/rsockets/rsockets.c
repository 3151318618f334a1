#include "rsockets.h"

int stream_rsocket(void)
{
    return CHECK_OK(rsocket(test_address().storage.ss_family, SOCK_STREAM, 0));
}

struct address bind_anywhere(int fd)
{
    struct address address = test_address();
    CHECK_OK(rbind(fd, SOCKADDR(&address), address.length));
    CHECK_OK(rgetsockname(fd, SOCKADDR(&address), &address.length));
    return address;
}

struct pair join(int listener, int client)
{
    struct address address = bind_anywhere(listener);
    CHECK_OK(rlisten(listener, 1));
    CHECK_OK(rconnect(client, SOCKADDR(&address), address.length));
    int server = CHECK_OK(raccept(listener, NULL, NULL));
    CHECK_OK(rclose(listener));
    CHECK_PATH(client);
    CHECK_PATH(server);
    return pair_of(client, server);
}

void set_option(int fd, int level, int name, int value)
{
    CHECK_OK(rsetsockopt(fd, level, name, &value, sizeof value));
}

int get_option(int fd, int level, int name)
{
    int value = -1;
    socklen_t length = sizeof value;
    CHECK_OK(rgetsockopt(fd, level, name, &value, &length));
    CHECK_EQ(length, sizeof value);
    return value;
}

void signal_peer(int from, int to)
{
    char byte = '!';
    CHECK_EQ(rsend(from, &byte, 1, 0), 1);
    CHECK_EQ(rrecv(to, &byte, 1, 0), 1);
}
