#include "answering.h"

#include <semaphore.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "support/unseen.h"

static void answer(int fd, sem_t *whole_uploads)
{
    struct stream replies = {.key = REPLY_KEY}, upload = {.key = UPLOAD_KEY};
    for (char request; read(fd, &request, 1) == 1;) {
        if (request == SEND_REPLY || request == SEND_LAST_REPLY)
            stream_write(&replies, fd, REPLY);
        switch (request) {
        case SEND_REPLY: continue;
        case SEND_LAST_REPLY: return;
        case TAKE_UPLOAD:
            stream_read(&upload, fd, UPLOAD);
            CHECK_EQ(read(fd, &request, 1), 0);
            CHECK_OK(sem_post(whole_uploads));
            return;
        case AWAIT_UPLOAD: CHECK_OK(sem_wait(whole_uploads)); break;
        case STOP_READING: poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, -1); return;
        case BE_KILLED: raise(SIGKILL); break;
        case BE_TERMINATED_WHEN_IDLE: sleep(2), raise(SIGTERM); break;
        }
        CHECK_EQ(send(fd, &request, 1, MSG_NOSIGNAL), 1);
    }
}

/* answering HOST PORT BUFFER: serves each client in a process of its own, until it is ended.
 * A size other than zero is for the receive buffers. */
ROLE(answering)
{
    struct address address = address_from(arguments[0], arguments[1]);
    sem_t *whole_uploads = shared_memory(sizeof *whole_uploads);
    int size = atoi(arguments[2]), listener = listen_at(&address);
    CHECK_OK(sem_init(whole_uploads, true, 0));
    CHECK(size == 0 || setsockopt(listener, SOL_SOCKET, SO_RCVBUF, &size, sizeof size) == 0);
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        int fd = CHECK_OK(accept(listener, NULL, NULL));
        if (CHECK_OK(fork()) == 0) {
            answer(fd, whole_uploads);
            exit(EXIT_SUCCESS);
        }
        CHECK_OK(close(fd));
    }
}

void ask(const struct end *end, enum request request)
{
    CHECK_EQ(write(end->fd, &(char){request}, 1), 1);
}

struct end connect_to_peer(int buffer_size)
{
    struct address address = address_from(getenv("TEST_PEER"), getenv("TEST_PEER_PORT"));
    int fd = CHECK_OK(socket(address.storage.ss_family, SOCK_STREAM, 0));
    if (buffer_size != 0)
        CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &buffer_size, sizeof buffer_size));
    CHECK_OK(connect(fd, SOCKADDR(&address), address.length));
    return (struct end){.fd = fd, .out.key = UPLOAD_KEY, .in.key = REPLY_KEY};
}

void warm_up(struct end *end)
{
    for (bool is_fast = false; !is_fast;) {
        uint64_t sent = path_fast_sent(end->fd), received = path_fast_received(end->fd);
        ask(end, ECHO_BYTE);
        CHECK_EQ(read(end->fd, &(char){0}, 1), 1);
        is_fast = path_fast_sent(end->fd) > sent && path_fast_received(end->fd) > received;
        is_fast |= path_expected() == PATH_TCP;
    }
    CHECK_PATH(end->fd);
}

struct end end_with_unread_reply(void)
{
    for (struct end end = connect_to_peer(0);; end_receive(&end, REPLY)) {
        int in_kernel;
        warm_up(&end);
        ask(&end, SEND_REPLY);
        await_unread(end.fd, REPLY);
        CHECK_EQ(unseen_call(SYS_ioctl, end.fd, FIONREAD, (long)&in_kernel, 0), 0);
        if (in_kernel == 0 || path_expected() == PATH_TCP)
            return end;
    }
}
