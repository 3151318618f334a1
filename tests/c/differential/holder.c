#include "holder.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/unseen.h"

void exchange_descriptor(int channel, int *fd, bool is_sending)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *fd)] = {0};
    struct msghdr message = {
        .msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
        .msg_control = control, .msg_controllen = sizeof control,
    };
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof *fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), fd, sizeof *fd);
    CHECK_EQ(is_sending ? sendmsg(channel, &message, 0) : recvmsg(channel, &message, 0), 1);
    memcpy(fd, CMSG_DATA(rights), sizeof *fd);
}

static char **holder_command(int channel)
{
    static char number[16], *argv[] = {NULL, "--role", "holder", number, NULL};
    argv[0] = (char *)own_program();
    sprintf(number, "%d", channel);
    return argv;
}

static void obey(int channel)
{
    for (struct order order; read(channel, &order, sizeof order) == sizeof order;) {
        struct end *end = &order.end;
        char buffer[UNREAD];
        switch (order.verb) {
        case SEND:
            end_send(end, order.length);
            break;
        case SEND_URGENT:
            CHECK_EQ(send(end->fd, "!", 1, MSG_OOB), 1);
            break;
        case RECEIVE:
            end_receive(end, order.length);
            break;
        case RECEIVE_AT_ONCE:
            CHECK_EQ(recv(end->fd, buffer, sizeof buffer, MSG_DONTWAIT), order.length);
            stream_consume(&end->in, buffer, order.length);
            break;
        case POLL:
            CHECK_EQ(poll_one(end->fd, POLLIN, 0), POLLIN);
            break;
        case CLOSE:
            CHECK_OK(close(end->fd));
            break;
        case TAKE:
        case PASS_BACK:
            exchange_descriptor(channel, &end->fd, order.verb == PASS_BACK);
            break;
        case DAEMONIZE:
            if (CHECK_OK(fork()) != 0)
                _exit(EXIT_SUCCESS);
            break;
        case EXEC:
            /* As in a search of the PATH. */
            CHECK_EQ(execv("/no/such/program", holder_command(channel)), -1);
            CHECK_OK(execv(own_program(), holder_command(channel)));
            break;
        case EXIT:
            return;
        }
        order.info = path_info(end->fd);
        order.process = getpid();
        CHECK_EQ(write(channel, &order, sizeof order), sizeof order);
    }
}

ROLE(holder)
{
    CHECK(!getenv("RSRS_INHERITED"));
    obey(atoi(arguments[0]));
}

struct holder holder_start(enum start start)
{
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels));
    CHECK_OK(fcntl(channels[0], F_SETFD, FD_CLOEXEC));
    char **argv = holder_command(channels[1]);
    pid_t process;
    if (start == BY_FORK) {
        process = IN_CHILD(close(channels[0]); obey(channels[1]));
    } else if (start == BY_SPAWN) {
        CHECK_EQ(posix_spawn(&process, argv[0], NULL, NULL, argv, environ), 0);
    } else if ((process = vfork()) == 0) {
        execv(argv[0], argv);
        _exit(EXIT_FAILURE);
    }
    CHECK_OK(close(channels[1]));
    return (struct holder){process, channels[0]};
}

struct order tell(struct holder *holder, enum verb verb, struct end *end, size_t length)
{
    struct order order = {.verb = verb, .length = length, .end = *end};
    CHECK_EQ(write(holder->channel, &order, sizeof order), sizeof order);
    if (verb == TAKE)
        exchange_descriptor(holder->channel, &order.end.fd, true);
    if (verb != EXEC && verb != EXIT)
        CHECK_EQ(read(holder->channel, &order, sizeof order), sizeof order);
    *end = order.end;
    return order;
}

void holder_finish(struct holder *holder)
{
    tell(holder, EXIT, &(struct end){0}, 0);
    await_success(holder->process);
}

void holder_kill(struct holder *holder)
{
    CHECK_OK(kill(holder->process, SIGKILL));
    await_killed(holder->process, SIGKILL);
}

struct path_info converse(struct holder *holder, struct end *far, struct end *near, int rounds)
{
    struct path_info info = {0};
    for (int round = 0; round < rounds; round++) {
        end_send(near, MESSAGE);
        tell(holder, RECEIVE, far, MESSAGE);
        info = tell(holder, SEND, far, MESSAGE).info;
        end_receive(near, MESSAGE);
    }
    return info;
}

void converse_until_fast(struct holder *holder, struct end *far, struct end *near)
{
    int64_t deadline = now_ms() + RETURN_LIMIT_MS;
    for (struct path_info before = converse(holder, far, near, 1), after;; before = after) {
        after = converse(holder, far, near, 1);
        if (path_expected() == PATH_TCP ||
            (after.shm_sent > before.shm_sent && after.shm_received > before.shm_received))
            return;
        if (now_ms() > deadline)
            FAIL("the holder is not fast both ways: %s", after.reason);
    }
}

struct pair lending(struct pair pair)
{
    CHECK_OK(fcntl(pair.client.fd, F_SETFD, FD_CLOEXEC));
    return pair;
}

void take_turns_at_writing(struct holder *holder, struct pair *pair)
{
    for (int turn = 0; turn < 5; turn++) {
        end_send(&pair->server, MESSAGE);
        tell(holder, SEND, &pair->server, MESSAGE);
    }
    unseen_stream_read(&pair->client.in, pair->client.fd, 10 * MESSAGE);
}
