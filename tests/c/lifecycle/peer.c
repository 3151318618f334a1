/* An echoing peer, and round trips to it in which every byte is verified. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "lifecycle.h"

enum { WARM_UP_LIMIT_MS = 60000 };

void echo(int fd)
{
    char bytes[4096];
    for (ssize_t length; (length = CHECK_OK(read(fd, bytes, sizeof bytes))) > 0;)
        CHECK_EQ(write(fd, bytes, length), length);
}

static void *echo_and_close(void *argument)
{
    int fd = (intptr_t)argument;
    echo(fd);
    CHECK_OK(close(fd));
    return NULL;
}

static void serve(int report, int connections)
{
    CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    struct address address;
    int listener = listener_open(&address);
    CHECK_EQ(write(report, &address, sizeof address), sizeof address);
    pthread_t threads[connections];
    for (int i = 0; i < connections; i++) {
        intptr_t fd = CHECK_OK(accept(listener, NULL, NULL));
        CHECK_EQ(pthread_create(&threads[i], NULL, echo_and_close, (void *)fd), 0);
    }
    for (int i = 0; i < connections; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
    exit(EXIT_SUCCESS);
}

pid_t start_echo_process(struct address *address, int connections)
{
    int report[2];
    CHECK_OK(pipe(report));
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        serve(report[1], connections);
    CHECK_OK(close(report[1]));
    CHECK_EQ(read(report[0], address, sizeof *address), sizeof *address);
    CHECK_OK(close(report[0]));
    return child;
}

struct end echoed_end(int fd, uint64_t key)
{
    return (struct end){.fd = fd, .out.key = key, .in.key = key};
}

void round_trip(struct end *end, size_t length)
{
    end_send(end, length);
    end_receive(end, length);
}

uint64_t fast_bytes(int fd)
{
    return path_fast_sent(fd) + path_fast_received(fd);
}

void warm_up(struct end *end)
{
    uint64_t before = fast_bytes(end->fd);
    int64_t deadline = now_ms() + WARM_UP_LIMIT_MS;
    bool carried;
    do {
        round_trip(end, 16);
        carried = path_expected() == PATH_TCP || fast_bytes(end->fd) > before;
    } while (!carried && now_ms() < deadline);
    CHECK_PATH(end->fd);
    CHECK(carried);
}
